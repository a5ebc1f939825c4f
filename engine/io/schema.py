"""What the registry says of each operator: as data for a person, and as a JSON Schema."""

from typing import Any

import msgspec

from ...kernels import registry
from ...kernels.attributes import Attribute
from ...kernels.declaration import Operator, Signature, Slot
from ...kernels.variable import Variable
from .jsonfile import strict
from .netfile import FORMAT, Document

_NAME = {"type": "string", "minLength": 1}
_NAMES = {"type": "array", "items": _NAME}
_SHARED = {
    "flat": _NAMES,
    "slot": {"anyOf": [_NAME, _NAMES]},
    "format": {"type": "array", "items": {"type": "integer", "minimum": 0}},
}
_OPS = {"type": "array", "items": {"$ref": "#/$defs/op"}}


def operator_entry(name: str) -> dict[str, Any]:
    declared = registry.find(name)
    aliases = [key for key, other in registry.registered().items() if other is declared]
    return {
        "type": declared.type,
        "aliases": [alias for alias in aliases if alias != declared.type],
        "formula": declared.formula,
        "inputs": [_slot(slot) for slot in declared.inputs],
        "outputs": [_slot(slot) for slot in declared.outputs],
        "attributes": [
            {"name": key, "type": _in_words(msgspec.json.schema(attribute.type))}
            | _default(attribute)
            for key, attribute in declared.attributes.items()
        ],
    }


def operator_names() -> list[str]:
    return [name for name, declared in registry.registered().items() if name == declared.type]


def network_schema() -> dict[str, Any]:
    """Lets an editor complete and check operator names, slots and attributes."""
    forward = registry.registered()
    grads = (declared.grad for declared in forward.values() if isinstance(declared, Operator))
    signatures: dict[str, Signature] = {**forward, **{grad.type: grad for grad in grads if grad}}
    types = [Document, Variable, *(a.type for s in forward.values() for a in s.attributes.values())]
    definitions = msgspec.json.schema_components(types)[1]

    top = definitions.pop("Document")
    top["properties"] |= {
        "format": {"const": FORMAT},
        "variables": {"type": "object", "additionalProperties": {"$ref": "#/$defs/Variable"}},
        "ops": _OPS,
    }
    cases = {name: _op_schema(declared) for name, declared in signatures.items()}
    cases["net"] = _closed({"type": {}, "name": {}, "ops": _OPS}, ["ops"])
    definitions["op"] = {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"enum": list(cases)}, "name": {"type": "string"}},
        "allOf": [
            {"if": {"properties": {"type": {"const": name}}}, "then": case}
            for name, case in cases.items()
        ],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "paddle-netop network",
        **_closed(top["properties"], top["required"]),
        "$defs": definitions | _SHARED,
    }


def _op_schema(declared: Signature) -> dict[str, Any]:
    def side(slots: tuple[Slot, ...]) -> dict[str, Any]:
        by_slot = _closed({slot.name: {"$ref": "#/$defs/slot"} for slot in slots}, [])
        return {"anyOf": [{"$ref": "#/$defs/flat"}, by_slot]}

    attributes = {
        name: msgspec.json.schema_components([attribute.type])[0][0] | _default(attribute)
        for name, attribute in declared.attributes.items()
    }
    formats = {key: {"$ref": "#/$defs/format"} for key in ("input_format", "output_format")}
    required = [name for name, attribute in declared.attributes.items() if attribute.required]
    members = {
        "type": {"description": declared.formula},
        "name": {},
        "inputs": side(declared.inputs),
        "outputs": side(declared.outputs),
        "attrs": _closed(attributes | formats, required),
    }
    return _closed(members, ["inputs", "outputs", *["attrs"] * bool(required)])


def _closed(properties: dict[str, Any], required: list[str]) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": required} if required else {})


def _default(attribute: Attribute) -> dict[str, Any]:
    return {} if attribute.required else {"default": strict(attribute.default)}


def _slot(slot: Slot) -> dict[str, Any]:
    traits = {
        "variadic": slot.variadic,
        "optional": slot.optional,
        "integer": slot.dtype == "int",
        "no gradient": not slot.differentiable and slot.dtype != "int",
    }
    return {"name": slot.name, "traits": [trait for trait, holds in traits.items() if holds]}


def _in_words(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return " or ".join(map(str, schema["enum"]))
    if "anyOf" in schema:
        return " or ".join(map(_in_words, schema["anyOf"]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(_in_words, schema['prefixItems']))}]"
    if "items" in schema:
        return f"list of {_in_words(schema['items'])}"
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = [
        f"{sign} {schema[key]}" for key, sign in signs.items() if abs(schema.get(key, 1e9)) < 1e9
    ]
    return f"{schema.get('type', 'object' if schema else 'any')} {', '.join(bounds)}".strip()
