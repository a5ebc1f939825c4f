"""The arguments and flags that the commands share."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..engine.io.files import require_writable
from ..engine.io.netfile import bundled_networks
from ..engine.runtime.runner import Settings
from ..kernels.devices import open_device
from ..kernels.registry import hidden_names, load_plugin
from ..kernels.spec import Shape
from .outputs import require_no_argument

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]


def stacked(*decorators: Decorator) -> Decorator:
    return lambda callback: functools.reduce(lambda f, d: d(f), reversed(decorators), callback)


def net_argument(*, required: bool = True) -> Decorator:
    def complete(
        _context: click.Context, _param: click.Parameter, start: str
    ) -> list[CompletionItem]:
        names = [name for name in bundled_networks() if start and name.startswith(start)]
        return [*map(CompletionItem, names)] or [CompletionItem(start, type="file")]

    return click.argument("net", required=required, shell_complete=complete)


def output_option(
    *names: str,
    help: str,
    metavar: str = "FILE",
    trial: Callable[[Path], None] = require_writable,
    may_replace: Collection[str] = (),
) -> Decorator:
    """A path to write to, which is tried before the work starts.

    It must be none of the command's other files, but for the parameters that it `may_replace`.
    """

    def check(context: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
        if path is not None and not context.resilient_parsing:
            trial(path)
        return path

    path = click.Path(path_type=Path, readable=False)
    option = click.option(*names, type=path, callback=check, metavar=metavar, help=help)

    def guarded(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def apart_from_inputs(*args: Any, **arguments: Any) -> Any:
            if output := click.get_current_context().params[names[-1].removeprefix("--")]:
                require_no_argument(output, names[0], may_replace)
            return callback(*args, **arguments)

        return option(apart_from_inputs)

    return guarded


def common(callback: Callback) -> Callback:
    """Adds --plugin and --json, and passes the terminal first."""

    def note_json(context: click.Context, _param: click.Parameter, wanted: bool) -> None:
        if context.obj is not None:  # shell completion parses without a terminal
            context.obj.wants_json = wanted

    @click.option(
        "--plugin",
        "plugins",
        type=click.Path(path_type=Path),
        multiple=True,
        metavar="FILE.py",
        help="Load your own operators. Repeatable.",
    )
    @click.option(
        "--json",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=note_json,
        help="Print one JSON document and nothing else.",
    )
    @functools.wraps(callback)
    def with_plugins(*, plugins: tuple[Path, ...], **arguments: Any) -> Any:
        terminal = click.get_current_context().obj
        for plugin in plugins:
            load_plugin(plugin)
        for name in hidden_names():
            terminal.note(
                f"a plugin's {name!r} runs only where that type is named; with replace=True, "
                "models and composites would use it in place of the built-in one"
            )
        return callback(terminal, **arguments)

    return with_plugins


def computing(callback: Callback) -> Callback:
    """Adds the flags of commands that compute, and passes them as `settings`."""

    @click.option("--device", default="cpu", metavar="cpu|gpu[:N]", help="Where to compute.")
    @click.option(
        "--dtype", type=click.Choice(["float32", "float64"]), help="Replace every float type."
    )
    @click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seed of all that is drawn."
    )
    @shaping
    @click.option(
        "--kernels",
        type=click.Choice(["auto", "fast", "plain"]),
        default="auto",
        help="auto takes the fast kernels for large tensors and repeated steps.",
    )
    @functools.wraps(callback)
    def with_settings(*args: Any, device: str, **arguments: Any) -> Any:
        names = arguments.keys() & {"dtype", "seed", "shapes", "kernels", "batch", "optimize"}
        settings = Settings(open_device(device), **{name: arguments.pop(name) for name in names})
        for note in settings.device.notes:
            click.get_current_context().obj.note(note)
        return callback(*args, settings=settings, **arguments)

    return with_settings


feeding = stacked(
    click.option(
        "--feed",
        "feeds",
        multiple=True,
        type=click.Path(readable=False),
        metavar="FILE|NAME=FILE.npy",
        help="Values from .npz, .safetensors, .pdparams or .npy. Repeatable.",
    ),
    click.option(
        "--batch",
        type=click.IntRange(1),
        metavar="N",
        help="The size of a null dimension that is not fed.",
    ),
)


def _parse_shapes(
    _context: click.Context, _param: click.Parameter, entries: tuple[str, ...]
) -> dict[str, Shape]:
    shapes = {}
    for entry in entries:
        name, _, sizes = entry.rpartition("=")
        parts = sizes.replace("x", ",").split(",")
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"{entry!r} is not like X=64,128")
        shapes[name] = tuple(map(int, parts))
    return shapes


shaping = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_parse_shapes,
    metavar="NAME=64,128",
    help="The shape of an input that is not fed. Repeatable.",
)


optimizing = click.option(
    "--no-optimize",
    "optimize",
    flag_value=False,
    default=True,
    help="Run the net as written: no op is fused, and no memory is shared.",
)

freezing = click.option(
    "--no-grad", multiple=True, metavar="GLOB", help="Freeze these variables. Repeatable."
)
