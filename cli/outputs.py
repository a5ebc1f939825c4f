"""Keeps a command's outputs off its inputs."""

from collections.abc import Collection, Sequence
from pathlib import Path

import click

from ..engine.graph.network import Network
from ..engine.io.feedfile import read_feeds, split_argument
from ..engine.io.files import is_same_file, require_apart
from ..engine.runtime.feed import by_own_names, listed
from ..kernels.errors import require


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


def require_feeds_kept(
    save: Path, feeds: Sequence[str], network: Network, saved: Collection[str]
) -> None:
    """A feed may be saved over only with new values of all that it holds, in its own format."""
    for argument in (each for each in feeds if is_same_file(save, split_argument(each)[1])):
        problem = f"--save {save} would replace the file that is given to --feed"
        feed = read_feeds([argument])
        require(not any(fed.alias for fed in feed.values()), f"{problem}; name another file")
        lost = [repr(v) for v in by_own_names(feed, saved, network.aliases) if v not in saved]
        require(not lost, f"{problem}, and lose {listed(lost)}; name another file")
