from pathlib import Path

import numpy as np
import pytest


def _download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


@pytest.fixture(scope="session")
def resnet_weights():
    return _download("timm/resnet18.a1_in1k", "model.safetensors")


@pytest.fixture(scope="session")
def minilm():
    return _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture
def tokens():
    """One sentence of 12 tokens, padded to 16."""
    ids = np.random.default_rng(0).integers(1000, 30522, (1, 16))
    ids[0, 0], ids[0, 11], ids[0, 12:] = 101, 102, 0
    mask = (ids != 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
