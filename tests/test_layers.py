"""Imports run one way, in the order that docs/architecture.md gives, and class names are unique."""

import ast
from collections import defaultdict
from importlib.util import resolve_name

import pytest
from support import ROOT

LAYERS = [
    "kernels",
    "engine.graph",
    "engine.runtime",
    "engine.io",
    "engine.training",
    "engine.check",  # what all checks share: results, options, closeness
    "engine.check.numeric",
    "engine.check.frameworks",
    "engine.check.replay",
    "engine.check.functions",
    "engine.check.operators",
    "engine.check.steps",
    "engine.check.watch",
    "engine.check.entry",
    "engine.check.suites",
    "engine",  # only its __init__
    "cli",
]
"""Each may import those before it."""
FURTHER = {
    "engine.check.numeric": ("engine.graph", "engine.runtime", "engine.io", "engine.training"),
    "engine.check.frameworks": ("engine.graph", "engine.runtime", "engine.io", "engine.training"),
    "engine.check.operators": ("engine.check.frameworks",),
}
"""What a layer must not know, though it comes earlier."""
PARALLEL = {
    "Comparison": ["engine/check/steps/jax_comparison", "engine/check/steps/pytorch/comparison"],
    "Step": ["engine/check/steps/jax_step", "engine/check/steps/pytorch/record"],
    "Steps": ["engine/check/watch/jax_steps", "engine/check/watch/torch_steps"],
    "_Watcher": [f"engine/check/watch/{name}" for name in ("jax", "paddle", "pytorch")],
}
"""Classes that have the same role, one for each framework."""
RELEASED = {"Step": ["kernels/ops/chain"]}
"""docs/network.schema.json has published this name, for another thing."""
SOURCES = sorted(
    path for top in ("cli", "engine", "kernels") for path in (ROOT / top).rglob("*.py")
)


def layer_of(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def imports_of(path):
    package = ".".join(["paddle_netop", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.partition(".")[2] for name in names if name.startswith("paddle_netop."))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1]).difference(FURTHER.get(layer, ()))
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    members = {module: path for module, path in modules.items() if layer_of(module) == layer}
    assert members
    assert not [
        f"{module} imports {imported}"
        for module, path in members.items()
        for imported in imports_of(path)
        if layer_of(imported) not in allowed
    ]


def test_the_engine_has_no_module_outside_its_packages():
    assert [path.name for path in (ROOT / "engine").glob("*.py")] == ["__init__.py"]


def test_no_class_name_is_defined_twice():
    modules = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                modules[node.name].append(path.relative_to(ROOT).with_suffix("").as_posix())
    repeated = {name: sorted(found) for name, found in modules.items() if len(found) > 1}
    assert repeated == {
        name: sorted(PARALLEL.get(name, []) + RELEASED.get(name, [])) for name in PARALLEL
    }
