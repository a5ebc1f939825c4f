"""Runs ONNX's own node tests through the importer. As a script, it prints the manual's counts."""

import functools
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from paddle_netop.engine import InputError
from paddle_netop.engine.io.netfile import load_network
from paddle_netop.engine.io.onnx.importer import SUPPORTED
from paddle_netop.engine.io.onnx.reader import all_nodes
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels.arrays import is_floating

MATCHES = "match"
MATCHES_FROZEN = "match once some inputs are initializers"
UNREACHABLE = "match onnx.reference, which misses the stated values too"
DRAWN = "match in shape and type, but state the draws of NumPy's generator"
REFUSED = "are refused"
WRONG = "are answered wrongly"
NOT_KNOWN = "must be known while loading"
MISSTATED = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}
"""Before onnx 1.24, their stated values came from an output width that was not a whole number."""


@dataclass
class Result:
    outcome: str
    message: str = ""


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    is_old = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    return [case for case in cases if not (is_old and case.name in MISSTATED)]


def accepted_cases():
    """Those that use only operator types which the importer accepts."""
    return [c for c in all_cases() if all(n.op_type in SUPPORTED for n in all_nodes(c.model.graph))]


def run_case(case, folder):
    """An input that must be known while loading, such as a shape, becomes an initializer."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    ((inputs, expected),) = case.data_sets
    feed = {entry.name: _array(value) for entry, value in zip(model.graph.input, inputs)}
    path = folder / "case.onnx"
    while True:
        onnx.save(model, path)
        try:
            network = load_network(
                path, {k: v.shape for k, v in feed.items() if hasattr(v, "shape")}
            )
            break
        except InputError as error:
            if NOT_KNOWN not in str(error):
                return Result(REFUSED, str(error))
            blamed = max(feed, key=lambda name, text=str(error): text.rfind(repr(name)))
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(blamed), blamed))

    fed = {name: Fed(value) for name, value in feed.items()}
    results = Run(network, fed, Settings(kernels="plain")).step()
    names = [entry.name for entry in model.graph.output]
    assert set(results) == set(names), case.name
    ours, stated = [results[name] for name in names], list(map(_array, expected))
    if _agree(ours, stated, case):
        return Result(MATCHES if len(feed) == len(inputs) else MATCHES_FROZEN)
    if any("seed" in op.attrs for op in network.net.leaves()):
        alike = all(
            a.shape == b.shape and (a.dtype.kind == "f") == is_floating(b.dtype)
            for a, b in zip(ours, stated)
        )
        return Result(DRAWN if alike else WRONG)
    # Some expansions round so much that no implementation reaches the values which they state.
    reference = ReferenceEvaluator(model).run(None, feed)
    is_unreachable = not _agree(reference, stated, case) and _agree(ours, reference, case)
    return Result(UNREACHABLE if is_unreachable else WRONG)


def _agree(results, expected, case):
    def same(got, wanted):
        if is_floating(wanted.dtype) and wanted.itemsize == 2:
            # We work in float32, and the stated values have been rounded at each step.
            slack, wide = 4 * float(ml_dtypes.finfo(wanted.dtype).eps), wanted.astype("f4")
            floor = slack * np.max(abs(wide), where=np.isfinite(wide), initial=0) / 2
            return got.shape == wide.shape and np.allclose(got, wide, slack, floor, equal_nan=True)
        if wanted.dtype.kind != "f":
            return np.array_equal(got, wanted)
        alike = (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        return alike and np.allclose(got, wanted, case.rtol, case.atol, equal_nan=True)

    return all(same(got, wanted) for got, wanted in zip(results, expected, strict=True))


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = [run_case(case, Path(folder)) for case in accepted_cases()]
    print(f"onnx {onnx.__version__}: {len(all_cases())} cases")
    print(f"{len(results)} use only the {len(SUPPORTED)} accepted operator types")
    for outcome in MATCHES, MATCHES_FROZEN, UNREACHABLE, DRAWN, WRONG, REFUSED:
        print(f"{sum(result.outcome == outcome for result in results):6} {outcome}")
    for case, result in zip(accepted_cases(), results):
        if result.outcome == WRONG:
            print(f"{'':10} wrong: {case.name}")
    causes = Counter(r.message.rpartition(": ")[2] for r in results if r.message)
    for cause, count in causes.most_common():
        print(f"{count:10} {cause}")
