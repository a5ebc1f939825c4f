"""Walks a model's graph, and has each node converted."""

import inspect
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, shape_inference
from onnx.checker import ValidationError

from ....kernels.arrays import Array
from ....kernels.errors import InputError, located, require, user_code
from ....kernels.spec import Shape
from ....kernels.variable import Variable, cast
from ...graph.net import NetOp
from ...graph.network import Network
from ...graph.op import EMPTY, label
from ...graph.pruning import prune
from . import reader
from .builder import Builder, NetTensor, TensorSequence
from .converters import CONVERTERS
from .exporters.dynamo import call_of
from .inputs import id_range
from .opsets import opset_of
from .parameters import ParameterRule
from .plugins import PLUGIN_CONVERTERS

DEFINED_BY_OTHERS = {"Attention", "GroupNormalization", "RMSNormalization", "RotaryEmbedding"}
"""Converted through the standard's own definitions of them in simpler operators."""
SUPPORTED = {*CONVERTERS, *DEFINED_BY_OTHERS, "If"}
_SIZED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}

NameScope = MutableMapping[str, Any]
"""A `NetTensor` for each name, or `TensorSequence`."""


@dataclass(frozen=True)
class StoragePolicy:
    """How a model's stored tensors become variables, alike for every size of its inputs."""

    rule: ParameterRule
    fed: Mapping[str, Array]
    """These take the place of stored values, in every use."""
    names: dict[reader.TensorPath, str] = field(default_factory=dict)
    """Given as tensors are met, since those of two subgraphs may have one name."""
    values: dict[reader.TensorPath, tuple[Array, bool]] = field(default_factory=dict)
    """Each value and whether it is learnt. All sizes share the array, which training changes."""

    def settled(
        self, place: reader.TensorPath, stored: Array, *, is_initializer: bool
    ) -> tuple[Array, bool]:
        name = self.names[place]
        learnt = self.rule.is_parameter(place[-1], stored, is_initializer=is_initializer)
        if (fed := self.fed.get(name)) is not None and fed.shape == stored.shape:
            with located(f"the fed {name!r}"):
                return cast(fed, stored.dtype), learnt
        return np.require(stored, requirements="W"), learnt


def convert_model(
    model: onnx.ModelProto, path: Path, storage: StoragePolicy, shapes: Mapping[str, Shape]
) -> Network:
    """`shapes` has that of each input."""
    graph = model.graph
    outputs = [entry.name for entry in graph.output]
    names = [*(e.name for e in reader.inputs_of(graph)), *(t.name for t in graph.initializer)]
    names += (name for node in graph.node for name in node.output if name)
    for name, count in Counter(names).items():
        require(count == 1, f"{name!r} is defined {count} times")
        require(name not in ("", EMPTY), f"the name {name!r} is reserved")

    builder = Builder([*names, *storage.names.values()])
    scope: dict[str, NetTensor] = {}
    for entry in reader.inputs_of(graph):
        with located(f"input {entry.name!r}"):
            dtype = reader.dtype_of(entry.type.tensor_type.elem_type)
            scope[entry.name] = builder.declare(entry.name, shapes[entry.name], dtype)
    fed = dict(scope)
    _Walker(builder, path, opset_of(model), storage).model_graph(graph, scope)

    ops = prune(builder.ops, outputs)
    folded = {*builder.fixed, *builder.constants}.intersection(storage.fed, storage.names.values())
    held = builder.variables({*(v for op in ops for v in op.reads), *folded})
    variables = {}
    for name, tensor in fed.items():
        within = None if tensor.is_float else id_range(name, ops, builder.specs)
        type_name: Any = tensor.spec.dtype.name
        variables[name] = Variable(tensor.shape, dtype=type_name, range=within)
    net = NetOp(ops).seal()
    no_grad = (
        *(
            k
            for k, v in held.items()
            if v.is_float and (not v.parameter or storage.rule.is_frozen(k))
        ),
        *(name for name in net.outputs if name in builder.detached),
    )
    return Network(
        str(path),
        variables | held,
        net,
        no_grad=no_grad,
        name=graph.name,
        imported=True,
        overwrites={},
    )


def require_supported(graph: onnx.GraphProto) -> None:
    counts = Counter(map(_key, reader.all_nodes(graph)))
    missing = {
        ".".join(filter(None, key)): count
        for key, count in sorted(counts.items())
        if key not in PLUGIN_CONVERTERS and (key[0] or key[1] not in SUPPORTED)
    }
    remedy = (
        f"no plugin can add {' or '.join(sized)}, since the size of the result depends on the data"
        if (sized := sorted(_SIZED_BY_DATA.intersection(missing)))
        else "a --plugin can convert them with paddle_netop.engine.onnx_converter, as "
        "docs/onnx.md shows"
    )
    kinds = ", ".join(f"{kind} (×{count})" for kind, count in missing.items())
    require(not missing, f"these operators are not supported: {kinds}; {remedy}")
    require(not graph.sparse_initializer, "sparse initializers are not supported")


def _key(node: onnx.NodeProto) -> tuple[str, str]:
    return "" if node.domain in reader.STANDARD_DOMAINS else node.domain, node.op_type


class _Walker:
    def __init__(
        self,
        builder: Builder,
        path: Path,
        opset: int,
        storage: StoragePolicy,
        within: reader.TensorPath = (),
    ) -> None:
        self.builder, self.path, self.opset, self.storage = builder, path, opset, storage
        self.within = within

    def model_graph(self, graph: onnx.GraphProto, scope: NameScope) -> None:
        """The top level, whose tensors keep their names."""
        for tensor in graph.initializer:
            scope[tensor.name] = self._initializer(tensor)
        outputs = {entry.name for entry in graph.output}
        written = {name for node in graph.node for name in node.output if name}
        for entry in graph.output:
            require(entry.name in written, f"output {entry.name!r} is not computed by any node")
        read = {name for node in reader.all_nodes(graph) for name in node.input}

        for index, node in enumerate(graph.node):
            self.builder.stem, self.builder.node_name = next(iter(node.output), ""), node.name
            first_op = len(self.builder.ops)
            with located(label(f"node {index}", node.op_type, node.name)):
                results = self._node(node, scope)
                is_tensor = [attribute.name for attribute in node.attribute] == ["value"]
                if node.op_type == "Constant" and is_tensor and results.keys() - outputs:
                    ((name, tensor),) = results.items()
                    read_value = partial(tensor.known().astype, tensor.dtype, copy=False)
                    scope[name] = self._stored(name, read_value, is_initializer=False)
                    continue
                fresh = {name for op in self.builder.ops[first_op:] for name in op.writes}
                renames: dict[str, str] = {}
                for name, tensor in results.items():
                    if isinstance(tensor, TensorSequence):
                        require(name not in outputs, "a sequence as an output is not supported")
                        scope[name] = tensor
                        continue
                    # A network's results are what nothing reads, so such an output is a copy.
                    if name in outputs and name in read:
                        self.builder.named(tensor, name, computed=True)
                        scope[name] = tensor
                    elif tensor.name in fresh and len(results) == 1:
                        renames[tensor.name] = name
                        scope[name] = replace(tensor, name=name)
                    else:
                        scope[name] = self.builder.named(tensor, name, computed=name in outputs)
                self.builder.rename(renames, first_op)

    def _initializer(self, tensor: onnx.TensorProto) -> NetTensor:
        with located(f"initializer {tensor.name!r}"):
            read = partial(reader.read_tensor, tensor, self.path)
            return self._stored(tensor.name, read, is_initializer=True)

    def _stored(self, name: str, read: Callable[[], Array], *, is_initializer: bool) -> NetTensor:
        storage, place = self.storage, (*self.within, name)
        if place not in storage.rule.places:  # of a function, so it could not be saved
            return self.builder.constant(
                read(), self.builder.own_name(name) if self.within else name
            )
        if place not in storage.names:
            storage.names[place] = self.builder.own_name(name) if self.within else name
        if place not in storage.values:
            storage.values[place] = storage.settled(place, read(), is_initializer=is_initializer)
        name, (value, learnt) = storage.names[place], storage.values[place]
        if learnt or (is_initializer and value.dtype.kind == "f"):
            return self.builder.store(value, name, learnt=learnt)
        return self.builder.constant(value, name)

    def _node(self, node: onnx.NodeProto, scope: NameScope) -> dict[str, Any]:
        for name in node.input:
            require(not name or name in scope, f"reads {name!r}, which nothing before it defines")
        inputs = [scope.get(name) for name in node.input]
        if converter := PLUGIN_CONVERTERS.get(_key(node)):
            return self._by_plugin(converter, node, inputs)
        schema, dtypes = self._vet(node, scope)
        if schema.inputs and schema.inputs[-1].option == schema.FormalParameterOption.Variadic:
            require(all(inputs), "is not valid: an input has no name")
        attrs = self._attributes(node)

        if node.op_type == "If":
            require(len(inputs) == 1 and inputs[0], "needs one condition")
            results = self._branch(node, attrs, scope)
        elif node.op_type in DEFINED_BY_OTHERS:
            results = self._definition(node, schema, inputs)
        else:
            results = self._converted(node, inputs, attrs)
        for position, name in enumerate(node.output[len(results) :], len(results)):
            formal = schema.outputs[min(position, len(schema.outputs) - 1)].name
            require(not name, f"its output {formal} is not supported")
        return {
            name: replace(tensor, dtype=dtypes[name]) if name in dtypes else tensor
            for name, tensor in zip(node.output, results)
            if name and tensor
        }

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        attrs = {}
        for attribute in node.attribute:
            with located(f"attribute {attribute.name!r}"):
                attrs[attribute.name] = reader.read_attribute(attribute, self.path)
        return attrs

    def _by_plugin(
        self,
        converter: Callable[..., Any],
        node: onnx.NodeProto,
        inputs: Sequence[NetTensor | None],
    ) -> dict[str, NetTensor]:
        attrs = self._attributes(node)
        with user_code(f"the converter of {node.op_type}"):
            result = converter(*inputs, **attrs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        named = [(name, k) for k, name in enumerate(node.output) if name]
        fits = all(k < len(results) and isinstance(results[k], NetTensor) for _, k in named)
        require(
            fits, f"its converter must return a tensor for each of its {len(node.output)} outputs"
        )
        return {name: results[k] for name, k in named}

    def _vet(
        self, node: onnx.NodeProto, scope: NameScope
    ) -> tuple[onnx.defs.OpSchema, dict[str, np.dtype[Any]]]:
        """Has onnx check the node's attributes, arity and types. Gives its outputs' types."""
        require(onnx.defs.has(node.op_type, self.opset), f"does not exist in opset {self.opset}")
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        if node.op_type == "If":  # its branches are checked as they are walked
            return schema, {}
        types = {name: _type(scope[name]) for name in node.input if name}
        try:
            inferred = shape_inference.infer_node_outputs(schema, node, types)
        except (ValidationError, shape_inference.InferenceError, ValueError) as error:
            raise InputError(f"is not valid: {reader.first_line(error)}") from None
        codes = {name: kind.tensor_type.elem_type for name, kind in inferred.items()}
        return schema, {name: reader.dtype_of(code) for name, code in codes.items() if code}

    def _converted(
        self, node: onnx.NodeProto, inputs: Sequence[NetTensor | None], attrs: dict[str, Any]
    ) -> list[Any]:
        converter = CONVERTERS[node.op_type]
        parameters = inspect.signature(converter).parameters
        for name in attrs:
            require(name in parameters, f"its attribute {name!r} is not supported")
        context = {"opset": self.opset, "outputs": len(node.output), "builder": self.builder}
        context |= {"call": call_of(node)} if "call" in parameters else {}
        with np.errstate(all="ignore"):
            result = converter(
                *inputs, **attrs, **{k: context[k] for k in context & parameters.keys()}
            )
        results = result if isinstance(result, list) else [result]
        return [
            r if isinstance(r, NetTensor | TensorSequence) else self.builder.constant(np.asarray(r))
            for r in results
        ]

    def _branch(
        self, node: onnx.NodeProto, attrs: dict[str, Any], scope: NameScope
    ) -> list[NetTensor | None]:
        condition = scope[node.input[0]]
        require(condition.spec.size == 1, f"its condition has shape {condition.spec}")
        name = "then_branch" if condition.known().item() else "else_branch"
        graph = attrs.get(name)
        if not isinstance(graph, onnx.GraphProto):
            raise InputError(f"has no {name}")
        within = *self.within, *node.output, name
        walker = _Walker(self.builder, self.path, self.opset, self.storage, within)
        inner = {tensor.name: walker._initializer(tensor) for tensor in graph.initializer}
        return walker._body(
            graph.node, [entry.name for entry in graph.output], ChainMap(inner, scope)
        )

    def _definition(
        self, node: onnx.NodeProto, schema: Any, inputs: Sequence[NetTensor | None]
    ) -> list[NetTensor | None]:
        require(not schema.deprecated, f"is deprecated in opset {self.opset}")
        version = max(
            v for v in schema.context_dependent_function_opset_versions if v <= self.opset
        )
        types = [(_type(t, t.shape) if t else onnx.TypeProto()).SerializeToString() for t in inputs]
        function = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        )
        require(function.node, "onnx gives no definition of it for these inputs and attributes")
        given = {name: a.default_value for name, a in schema.attributes.items()}
        given |= {attribute.name: attribute for attribute in node.attribute}
        for attribute in (a for inner in function.node for a in inner.attribute if a.ref_attr_name):
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        scope = {name: tensor for name, tensor in zip(function.input, inputs) if tensor}
        wanted = [formal if name else "" for formal, name in zip(function.output, node.output)]
        return _Walker(self.builder, self.path, version, self.storage)._body(
            function.node, wanted, scope
        )

    def _body(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: NameScope
    ) -> list[NetTensor | None]:
        for node in nodes:
            with located(node.op_type):
                require(
                    node.op_type in SUPPORTED or _key(node) in PLUGIN_CONVERTERS,
                    "this operator is not supported",
                )
                scope.update(self._node(node, scope))
        for name in outputs:
            require(not name or name in scope, f"nothing computes its output {name!r}")
        return [scope.get(name) for name in outputs]


def _type(tensor: NetTensor | TensorSequence, shape: Shape | None = None) -> onnx.TypeProto:
    if isinstance(tensor, TensorSequence):
        return helper.make_sequence_type_proto(_type(tensor[0]))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)
