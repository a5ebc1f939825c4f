"""Where the trained parameters go, also when a run is stopped."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ...kernels.arrays import Array
from ..io.files import is_same_file, require_apart, require_storable, save_tensors, suffix_notes
from ..io.outputs import require_feeds_kept
from .trainer import Trainer


class Saver:
    """Whatever could refuse the file does so here, before the first step."""

    def __init__(self, trainer: Trainer, path: Path, feeds: Sequence[str]) -> None:
        self._trainer, self.path = trainer, path
        self._write: Callable[[Path, Mapping[str, Array]], None] = save_tensors
        self._fed: Mapping[str, Array] = {}
        network, model = trainer.network, trainer.sizing.model
        sources, names = network.files, list(trainer.parameters())
        if model and path.suffix.lower() == ".onnx":
            self._write, names = model.writer(set(names)).save, []
            self._fed = trainer.data.inputs.fed  # a constant too may be replaced
            sources = () if is_same_file(path, model.path) else sources
        else:
            require_storable(path, names)
        require_apart(path, "--save", sources, f"what {network.source} is read from")
        require_feeds_kept(path, feeds, network, names)
        self.notes = suffix_notes(path, names) if names else []

        starts = (trainer.sizing.feed.get(name) for name in trainer.parameters())
        self.in_place = all(fed and is_same_file(Path(fed.source), path) for fed in starts)
        """Whether the run saves over the weights that it starts from."""

    def save(self, path: Path) -> str:
        """Gives a note that says what was saved. No step may follow."""
        self._trainer.finish()
        self._write(path, {**self._fed, **self._trainer.parameters()})
        return f"saved the parameters after {self._trainer.steps} steps in {path}"

    def unfinished_path(self, has_checkpoint: bool) -> Path:
        """A file may hold better weights than an unfinished run's.

        And a checkpoint needs the starting weights as they are, to know its run by.
        """
        path = self.path
        if (self.in_place and not has_checkpoint) or not path.is_file():
            return path
        others = (path.with_stem(f"{path.stem}.interrupted-{n}") for n in itertools.count(1))
        return next(other for other in others if not other.exists())
