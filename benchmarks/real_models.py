"""The time and memory that `paddle-gradcheck net` takes on two pretrained models.

Needs the `pretrained` dependency group, and downloads the models from Hugging Face.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

_COMMANDS = Path(sys.executable).parent
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def measure(program: str, *words: str) -> tuple[Any, float, int]:
    """A command's JSON, its wall time from start to exit, and its peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen([_COMMANDS / program, *words, "--json"], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        report = json.load(child.stdout)
        _, _, usage = os.wait4(child.pid, 0)
    return report, time.perf_counter() - start, usage.ru_maxrss * _RSS_UNIT


def save_tokens(path: Path) -> None:
    """One sentence of 12 tokens, padded to 16."""
    ids = np.random.default_rng(0).integers(1000, 30522, (1, 16))
    ids[0, 0], ids[0, 11], ids[0, 12:] = 101, 102, 0
    np.savez(path, input_ids=ids, attention_mask=ids != 0, token_type_ids=np.zeros_like(ids))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder) / "tokens.npz"
        save_tokens(tokens)
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        models = {
            "ResNet-18, one 224×224 image": ["resnet18", "--feed", weights],
            "all-MiniLM-L6-v2, 16 tokens": [minilm, "--feed", str(tokens)],
        }
        print("| model | checks | verdict | wall time | float64 forward | ratio | peak memory |")
        print("|---|---|---|---|---|---|---|")
        for title, words in models.items():
            run, _, _ = measure("paddle-run", *words, "--dtype", "float64", "--repeat", "9")
            forward = run["timing"]["median_s"]
            check, seconds, peak = measure("paddle-gradcheck", "net", *words)
            checks = sum(entry["verdict"] != "skipped" for entry in check["checks"])
            print(
                f"| {title} | {checks} | {check['verdict']} | {seconds:.1f} s "
                f"| {forward * 1e3:.0f} ms | {seconds / forward:.0f} | {peak / 1e9:.2f} GB |"
            )


if __name__ == "__main__":
    main()
