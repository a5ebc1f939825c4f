"""Saving a failure, so that it can be run again on its own."""

import re
from pathlib import Path

from ...kernels.errors import InputError
from ..io.files import save_tensors
from ..io.netfile import save_network
from .findings import Reproducer


def save_evidence(evidence: Reproducer, folder: Path, label: str) -> tuple[Path, Path]:
    """Gives the network file and its feed."""
    stem = stem_in(folder, label)
    network, feed = stem.with_suffix(".json"), stem.with_suffix(".npz")
    save_tensors(feed, evidence.values)
    save_network(evidence.network, network)
    return network, feed


def stem_in(folder: Path, label: str) -> Path:
    """Makes the folder. Nothing in `label` can lead out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be made: {error.strerror}") from None
    return folder / re.sub(r"\W+", "_", label, flags=re.ASCII)[:100]
