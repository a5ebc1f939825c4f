"""paddle-gradcheck"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..engine.check.entry import gradcheck
from ..engine.check.findings import FUNCTION, Check
from ..engine.check.functions.trees import spread
from ..engine.check.operators.cases import check_case
from ..engine.check.operators.draws import check_drawn, drawn_cases
from ..engine.check.operators.fitting import requested_cases
from ..engine.check.operators.network import NetCheck
from ..engine.check.operators.operator import Plan
from ..engine.check.options import Options
from ..engine.check.replay.kernels import kernels_on_the_cpu
from ..engine.io.feedfile import read_feeds
from ..engine.io.files import require_writable_folder
from ..engine.io.jsonfile import parse_json
from ..engine.io.netfile import load_for
from ..engine.runtime.runner import Settings
from ..kernels import registry
from ..kernels.errors import InputError, located, require
from . import options
from .compare import Devices, compare_option, run_comparison
from .entry import Command, execute
from .gradcheck_diff import diff_command
from .gradcheck_options import PROBING, function_options, probing_options, verdict_options
from .gradcheck_output import WORDS, Output, reporting
from .gradcheck_script import judge_command, script_command
from .terminal import Terminal

_EXAMPLES = """\b
Examples:
  paddle-gradcheck script train.py -- --batch-size 8
  paddle-gradcheck op prelu
  paddle-gradcheck net lenet --feed batch.npz
  paddle-gradcheck fn my_function.py

Exit status: 0 pass, 1 fail, 2 bad input or an exception, 3 inconclusive.
"""
_OP_EXAMPLES = """\b
Examples:
  paddle-gradcheck op prelu conv2d
  paddle-gradcheck op prelu --shape X=64,128 --attr mode=channel
  paddle-gradcheck op swish --plugin swish.py --sweep 100 --repro failures
  paddle-gradcheck op --all --junit gradients.xml
"""
_NET_EXAMPLES = """\b
Examples:
  paddle-gradcheck net lenet --feed batch.npz
  paddle-gradcheck net model.onnx --only 'layer_norm' --only 'encoder.3.*'
  paddle-gradcheck net net.json --plugin ops.py --repro failures
"""
_FN_EXAMPLES = """\b
Example, for a file that holds this:
  import numpy as np
  inputs = [np.linspace(-2, 2, 50)]
  def forward(x): return np.sin(x)
  def backward(x, dy): return dy * np.cos(x)

  paddle-gradcheck fn sine.py
"""
_FILE_OPTIONS = [
    option.name for option in fields(Options) if option.name not in ("require", *PROBING)
]
"""The globals of a file that are passed on. One named `require` or `trace` is likely a function."""
_EVERYDAY_NAMES = "accept", "modes", "strict", "waive"
"""Options whose names a file may use for something else, as `modes = 12` in a spectral layer."""


class _Group(click.Group):
    command_class = Command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[WORDS] = list(args)  # the report ends with the command that repeats it
        return super().parse_args(ctx, args)


@click.group("paddle-gradcheck", cls=_Group, epilog=_EXAMPLES)
def command() -> None:
    """Check gradients against finite differences. There is no step or tolerance to tune."""


command.add_command(script_command)
command.add_command(diff_command)
command.add_command(judge_command)


def _parse_attrs(
    _context: click.Context, _param: click.Parameter, entries: Sequence[str]
) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"{entry!r} is not like mode=channel or strides=2,2")
        attrs[name] = value
        for spelling in (f"[{value}]" if "," in value else value, value):
            with contextlib.suppress(InputError):
                attrs[name] = parse_json(spelling)
    return attrs


def _complete_operator(
    _context: click.Context, _param: click.Parameter, start: str
) -> list[CompletionItem]:
    return [CompletionItem(name) for name in registry.registered() if name.startswith(start)]


_sweep_option = functools.partial(
    click.option, "--sweep", type=click.IntRange(0), default=0, metavar="N"
)
_operator_options = options.stacked(
    click.option(
        "--variants",
        is_flag=True,
        help="Also check each fast kernel that applies, and compare it with the plain one.",
    ),
    verdict_options,
    probing_options,
    options.output_option(
        "--repro",
        trial=require_writable_folder,
        metavar="DIR",
        help="Save each failure with its inputs, to be replayed on its own.",
    ),
    compare_option,
    reporting,
    options.computing,
    options.common,
)


@command.command("op", epilog=_OP_EXAMPLES, short_help="Check registered operators.")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=_complete_operator)
@click.option("--all", "everything", is_flag=True, help="Every operator, with --variants.")
@click.option(
    "--attr",
    "attrs",
    multiple=True,
    callback=_parse_attrs,
    metavar="NAME=VALUE",
    help="An attribute, such as mode=channel or strides=2,2. Repeatable.",
)
@_sweep_option(help="Draw N more shapes, attributes and values, and shrink a failure.")
@_operator_options
def op_command(
    terminal: Terminal,
    names: Sequence[str],
    everything: bool,
    attrs: Mapping[str, Any],
    sweep: int,
    variants: bool,
    resolution: float | None,
    accept: float | None,
    waive: Sequence[str],
    probing: Mapping[str, Any],
    repro: Path | None,
    devices: Devices | None,
    output: Output,
    settings: Settings,
) -> int:
    """Check each operator on its samples, in float64 unless --dtype says otherwise.

    --shape takes a slot's name, such as X. The other inputs are sized to suit it.
    """
    if bool(names) == everything:
        raise click.UsageError("give the names of operators, or --all")
    if everything and (attrs or settings.shapes):
        raise click.UsageError("--shape and --attr need the name of an operator, not --all")
    operators = dict.fromkeys(map(registry.find, names or registry.registered()))
    samples = [requested_cases(declared, settings.shapes, attrs) for declared in operators]
    if devices:
        _refuse_beside_compare()
        drawn = ([*cases, *drawn_cases(cases, sweep, settings.seed, attrs)] for cases in samples)
        networks = [case.network() for cases in drawn for case in cases]
        return run_comparison(terminal, networks, {}, replace(settings, shapes={}), devices)
    wanted = Options(require=resolution, accept=accept, waive=waive, **probing)
    plan = Plan(settings, wanted, variants or everything)

    def steps() -> Iterator[list[Check]]:
        for cases in samples:
            yield from (check_case(case, plan) for case in cases)
            yield from check_drawn(cases, sweep, plan, attrs)

    total = sum(len(cases) + sweep for cases in samples)
    checks = _collect(terminal, steps(), total)
    return output.conclude(checks, output.save_failures(checks, plan, repro))


@command.command("net", epilog=_NET_EXAMPLES, short_help="Check a network, operator by operator.")
@options.net_argument()
@options.feeding
@click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Check only ops with this type, name or output, or only end-to-end. Repeatable.",
)
@options.freezing
@options.optimizing
@_operator_options
def net_command(
    terminal: Terminal,
    net: str,
    feeds: Sequence[str],
    only: Sequence[str],
    no_grad: Sequence[str],
    variants: bool,
    resolution: float | None,
    accept: float | None,
    waive: Sequence[str],
    probing: Mapping[str, Any],
    repro: Path | None,
    devices: Devices | None,
    output: Output,
    settings: Settings,
) -> int:
    """Check each op of NET at the values that it meets, then the whole backward end to end.

    NET is a network file, an ONNX model or the name of a bundled network. It is checked in
    float64 unless --dtype says otherwise.
    """
    feed = read_feeds(feeds)
    plan = Plan(
        settings, Options(require=resolution, accept=accept, waive=waive, **probing), variants
    )
    network = load_for(net, feed, settings).without_gradients(no_grad)
    if devices:
        _refuse_beside_compare()
        return run_comparison(terminal, [network], feed, settings, devices)
    steps = NetCheck(network, feed, plan, only)
    for note in steps.notes:
        terminal.note(note)
    checks = _collect(terminal, iter(steps), len(steps))
    return replace(output, layout="net").conclude(checks, output.save_failures(checks, plan, repro))


@command.command("fn", epilog=_FN_EXAMPLES, short_help="Check a Python function.")
@click.argument("file", type=click.Path(path_type=Path, readable=False), metavar="FILE.py")
@_sweep_option(help="Check N drawn sizes, and shrink a failure. `inputs` must be a function.")
@function_options
@probing_options
@reporting
@options.common
def fn_command(
    terminal: Terminal,
    file: Path,
    seed: int,
    sweep: int,
    modes: Sequence[str],
    strict: bool,
    resolution: float | None,
    accept: float | None,
    waive: Sequence[str],
    probing: Mapping[str, Any],
    output: Output,
) -> int:
    """Check the function in FILE.py, which defines `forward` and `inputs`.

    For NumPy or CuPy arrays it also defines `backward(*inputs, *dys)`, which returns one
    gradient for each input. For PyTorch, JAX or Paddle tensors, the framework's own backward is
    checked. Globals such as `wrt`, `kwargs` and `reference` are passed on as options.
    """
    with located(file), kernels_on_the_cpu():
        defined: dict[str, Any] = registry.run_python_file(file)
        for name in ("forward", "inputs"):
            require(name in defined, f"does not define {name!r}")
        keywords = dict(_options_among(terminal, defined))
        flags = {"require": resolution, "accept": accept, "sweep": sweep, "modes": modes}
        flags |= {"strict": strict, "waive": waive and [*spread(keywords.get("waive", ())), *waive]}
        keywords |= {name: value for name, value in flags.items() if value} | {**probing}
        with terminal.progress(f"checking {file}", None):
            functions = defined["forward"], defined["inputs"], defined.get("backward")
            report = gradcheck(*functions, seed, **keywords)
    check = Check(FUNCTION, str(file), report, notes=tuple(report.footer()))
    return replace(output, verbose=True).conclude([check], {})


def _options_among(terminal: Terminal, defined: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name in filter(defined.__contains__, _FILE_OPTIONS):
        try:
            if name in _EVERYDAY_NAMES:
                Options(**{name: defined[name]})
        except (InputError, TypeError, ValueError):
            terminal.note(f"the global {name!r} holds no value of that option, so it is ignored")
        else:
            yield name, defined[name]


def _refuse_beside_compare() -> None:
    given = click.get_current_context().params
    for name in ("only", "variants", "resolution", "accept", "waive", "repro", "junit", *PROBING):
        if given.get(name):
            flag = "require" if name == "resolution" else name.replace("_", "-")
            raise click.UsageError(f"--compare checks no gradient, so --{flag} does not apply")


def _collect(terminal: Terminal, steps: Iterator[list[Check]], total: int) -> list[Check]:
    checks: list[Check] = []
    with terminal.progress("checking", total) as advance:
        for step in steps:
            checks += step
            advance(f"checked {step[0].type}")
    return checks


def main(argv: Sequence[str] | None = None) -> int:
    return execute(command, argv)
