"""Keeps a command's outputs off its inputs."""

from collections.abc import Collection
from pathlib import Path

import click

from ..engine.io.feedfile import split_argument
from ..engine.io.files import require_apart


def require_no_argument(output: Path, flag: str, but: Collection[str]) -> None:
    """Refuse an output that the command line also names as another parameter than those `but`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        is_file = isinstance(parameter.type, click.Path) or parameter.name == "net"
        if is_file and parameter.name not in but and flag not in parameter.opts:
            role = parameter.opts[-1] if isinstance(parameter, click.Option) else "the command"
            given = context.params.get(parameter.name or "")
            words = given if isinstance(given, tuple) else filter(None, [given])
            is_feed = parameter.name in ("feeds", "evals")
            paths = (split_argument(word)[1] if is_feed else Path(word) for word in words)
            require_apart(output, flag, paths, f"the file that is given to {role}")
