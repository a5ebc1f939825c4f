"""Keeps what a run saves off the files that it reads."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ...kernels.errors import require
from ..graph.network import Network
from ..runtime.feed import by_own_names, listed
from .feedfile import read_feeds, split_argument
from .files import is_same_file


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
