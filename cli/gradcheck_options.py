"""The flags that several of paddle-gradcheck's commands have."""

import click

from ..engine.check.options import ALL_MODES, CONTRACTS
from ..engine.check.report import Mode
from . import options

verdict_options = options.stacked(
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
    click.option(
        "--waive",
        type=click.Choice(CONTRACTS),
        multiple=True,
        metavar="CONTRACT",
        help="Skip a contract, such as 'repeated backward'. Repeatable.",
    ),
)
function_options = options.stacked(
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
    click.option("--strict", is_flag=True, help="Fail on the contracts that only warn, too."),
    verdict_options,
)
