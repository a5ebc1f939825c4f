"""The flags that say how a script's functions are judged, and their twins in pyproject.toml."""

import functools
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from ..engine.check.steps.declarations import Declarations
from ..engine.check.watch.settings import STEP_MEMORY, WatchSettings
from ..kernels.errors import InputError, located, require
from . import options
from .gradcheck_options import derivative_options, strict_option, tolerance_options

TABLE = "paddle-gradcheck"


class _Project(msgspec.Struct, forbid_unknown_fields=True):
    only: list[str] = []
    skip: list[str] = []
    surrogate: list[str] = []
    waive: dict[str, list[str] | str] = {}
    reference: dict[str, str] = {}


def _globs(flag: str, metavar: str, text: str) -> Callable[[options.Callback], options.Callback]:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{text} Repeatable.")


def verdict_options(callback: options.Callback) -> options.Callback:
    """Those that bear on steps. They are passed as `settings`."""

    @_globs("--only", "GLOB", "Functions to check.")
    @_globs("--skip", "GLOB", "Functions to leave out.")
    @_globs("--surrogate", "GLOB", "Functions or hooks that are not meant to give a derivative.")
    @tolerance_options
    @strict_option
    @functools.wraps(callback)
    def with_settings(
        *args: Any,
        only: Sequence[str],
        skip: Sequence[str],
        surrogate: Sequence[str],
        resolution: float | None,
        accept: float | None,
        strict: bool,
        reference: Sequence[str] = (),
        waive: Sequence[str] = (),
        modes: Sequence[str] = (),
        seed: int = 0,
        **arguments: Any,
    ) -> Any:
        project = _project()
        for pair in reference:
            require("=" in pair, f"--reference {pair}: write it as GLOB=MODULE:FUNCTION")
        declarations, waived = Declarations(
            only or project.only,
            [*project.skip, *skip],
            [*project.surrogate, *surrogate],
            {glob: [x] if isinstance(x, str) else x for glob, x in project.waive.items()},
            project.reference | dict(pair.rsplit("=", 1) for pair in reference),
        ).with_waivers(waive)
        settings = WatchSettings(
            declarations,
            seed=seed,
            require=resolution,
            accept=accept,
            modes=modes,
            strict=strict,
            waive=waived,
        )
        return callback(*args, settings=settings, **arguments)

    return with_settings


step_memory_option = click.option(
    "--step-memory",
    type=click.FloatRange(0),
    metavar="GB",
    help=f"The budget for a step's replay; by default {STEP_MEMORY:g}, or a third of the memory.",
)
script_options = options.stacked(
    _globs("--reference", "GLOB=MODULE:FUNCTION", "A plain function that others must agree with."),
    _globs("--waive", "[GLOB=]CONTRACT", "Skip a contract, such as 'repeated backward'."),
    derivative_options,
    verdict_options,
)


def _project() -> _Project:
    """From the nearest pyproject.toml that has the table."""
    for folder in Path.cwd(), *Path.cwd().parents:
        if (path := folder / "pyproject.toml").is_file():
            with located(path):
                try:
                    text = path.read_text("utf-8-sig")
                    if TABLE in text and TABLE in (tools := tomllib.loads(text).get("tool", {})):
                        return msgspec.convert(tools[TABLE], _Project)
                except (ValueError, OSError) as error:
                    raise InputError(f"[tool.{TABLE}]: {error}") from None
    return _Project()
