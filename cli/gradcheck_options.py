"""The flags that several of paddle-gradcheck's commands have."""

import functools
from typing import Any

import click

from ..engine.check.budget import CALLS, SECONDS
from ..engine.check.options import ALL_MODES, CONTRACTS
from ..engine.check.report import Mode
from . import options

PROBING = "max_calls", "max_seconds", "trace"

tolerance_options = options.stacked(
    click.option(
        "--require",
        "resolution",
        type=click.FloatRange(0, min_open=True),
        metavar="1e-3",
        help="A pass that could not have seen this relative error, in norm, is inconclusive.",
    ),
    click.option(
        "--accept",
        type=click.FloatRange(0, 1, max_open=True),
        metavar="1e-2",
        help="A relative error that you know of and allow. No verdict needs it.",
    ),
)
verdict_options = options.stacked(
    tolerance_options,
    click.option(
        "--waive",
        type=click.Choice(CONTRACTS),
        multiple=True,
        metavar="CONTRACT",
        help="Skip a contract, such as 'repeated backward'. Repeatable.",
    ),
)
derivative_options = options.stacked(
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed of the probes."
    ),
    click.option(
        "--mode",
        "modes",
        type=click.Choice([*map(str, Mode), ALL_MODES]),
        multiple=True,
        help="The derivative to check; by default, reverse, or what a script takes. Repeatable.",
    ),
)
strict_option = click.option(
    "--strict", is_flag=True, help="Fail on the contracts that only warn, too."
)
function_options = options.stacked(derivative_options, strict_option, verdict_options)


def probing_options(callback: options.Callback) -> options.Callback:
    """Adds the budget and --trace, and passes them as `probing`: keywords of `Options`."""

    @click.option(
        "--max-calls",
        type=click.IntRange(1),
        metavar="N",
        help=f"Stop a check after N calls of forward; by default, {CALLS:,} for each gradient.",
    )
    @click.option(
        "--max-seconds",
        type=click.FloatRange(0, min_open=True),
        metavar="S",
        help=f"Stop a check after S seconds; by default, {SECONDS:g} for each gradient.",
    )
    @click.option("--trace", is_flag=True, help="Show each probe, and what was concluded.")
    @functools.wraps(callback)
    def with_probing(*args: Any, **arguments: Any) -> Any:
        probing = {name: arguments.pop(name) for name in PROBING}
        return callback(*args, probing=probing, **arguments)

    return with_probing
