"""all-MiniLM-L6-v2 as ONNX, against ONNX Runtime."""

import numpy as np
import pytest

pytestmark = pytest.mark.pretrained


def onnx_runtime(model, feed):
    from onnxruntime import InferenceSession

    return InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)[0]


def paddle_run(cli, net, feed, flags=""):
    np.savez("feed.npz", **feed)
    outcome = cli(f"paddle-run --feed feed.npz --save out.npz {flags}", net)
    assert outcome.status == 0, outcome.err
    return np.load("out.npz")["last_hidden_state"]


@pytest.mark.parametrize("flags", ["", "--dtype float64", "--kernels fast"])
def test_the_output_is_onnx_runtimes(cli, minilm, tokens, flags):
    ours = paddle_run(cli, minilm, tokens, flags)
    np.testing.assert_allclose(ours, onnx_runtime(minilm, tokens), rtol=0, atol=1e-4)


def test_a_batch_of_unequal_sentences(cli, minilm):
    rng = np.random.default_rng(1)
    mask = (np.arange(37) < np.array([[37], [5], [20]])).astype(np.int64)
    feed = {
        "input_ids": rng.integers(1000, 30522, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, mask.shape),
    }
    ours = paddle_run(cli, minilm, feed)
    np.testing.assert_allclose(ours, onnx_runtime(minilm, feed), rtol=0, atol=1e-4)


def test_it_runs_again_as_json_and_weights(cli, minilm, tokens):
    assert cli("paddle-backward --shape input_ids=1,16 -o step.json", minilm).status == 0
    ours = paddle_run(cli, "step.json", tokens)
    np.testing.assert_allclose(ours, onnx_runtime(minilm, tokens), rtol=0, atol=1e-4)
