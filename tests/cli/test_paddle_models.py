"""Models in Paddle's own files, against Paddle itself."""

import json
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.frameworks
TRAIN = "paddle-run m.json --train --head cross-entropy --feed d.npz --json --save w.npz"


@pytest.fixture
def paddle():
    import paddle

    paddle.seed(0)
    return paddle


def text_model(paddle, dropout=0.0):
    nn = paddle.nn

    class Classifier(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(30, 8, padding_idx=0)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
            self.fixed = nn.Linear(8, 8, weight_attr=paddle.ParamAttr(trainable=False))
            self.register_buffer("offset", paddle.rand([8]))
            self.drop, self.out = nn.Dropout(dropout), nn.Linear(8, 3)

        def forward(self, x):
            encoded = self.encoder(self.words(x) + self.offset).mean(1)
            return self.out(self.drop(self.fixed(encoded)))

    x = np.random.default_rng(0).integers(1, 30, (12, 6))
    x[::2, 4:] = 0
    return Classifier(), x


def save(paddle, model, x):
    spec = paddle.static.InputSpec([None, *x.shape[1:]], x.dtype.name, "x")
    paddle.jit.save(model, "m", input_spec=[spec])
    np.savez("d.npz", x=x, label=np.arange(len(x)) % 3)


def losses_in_paddle(paddle, model, x, steps):
    optimizer = paddle.optimizer.Momentum(0.01, 0.9, model.parameters())
    for _ in range(steps):
        labels = paddle.arange(len(x)) % 3
        loss = paddle.nn.functional.cross_entropy(model(paddle.to_tensor(x)), labels)
        loss.backward(), optimizer.step(), optimizer.clear_grad()
        yield float(loss)


def small_resnet(paddle):
    nn, block = paddle.nn, paddle.vision.models.resnet.BasicBlock
    layers = nn.Conv2D(3, 4, 3), block(4, 4), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(*layers), np.random.default_rng(0).normal(size=(12, 3, 9, 9)).astype("f4")


@pytest.mark.parametrize("build", [text_model, small_resnet])
def test_a_model_runs_passes_the_check_and_trains_as_in_paddle(build, paddle, cli):
    model, x = build(paddle)
    save(paddle, model, x)
    model.eval()
    assert cli("paddle-run m.json --feed d.npz --save y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), model(paddle.to_tensor(x)), 1e-4, 1e-5)
    assert cli("paddle-gradcheck net m.json --batch 2").status == 0

    outcome = cli(f"{TRAIN} --epochs 6 --learning-rate 0.01")
    assert outcome.err.count("note:") == 1  # that it saved
    model.train()
    expected = list(losses_in_paddle(paddle, model, x, 6))
    np.testing.assert_allclose([epoch["loss"] for epoch in outcome.json["epochs"]], expected, 1e-4)
    state = {tensor.name: tensor.numpy() for tensor in model.state_dict().values()}
    assert state.keys() == np.load("w.npz").keys()
    for name, value in np.load("w.npz").items():
        np.testing.assert_allclose(value, state[name], 1e-3, 1e-5, err_msg=name)


def test_a_state_dict_is_a_feed_and_its_keys_can_be_frozen(paddle, cli):
    model, x = text_model(paddle, dropout=0.5)
    save(paddle, model, x)
    list(losses_in_paddle(paddle, model, x, 3))
    paddle.save(model.state_dict(), "tuned.pdparams")
    model.eval()
    labels = paddle.arange(12) % 3
    loss = float(paddle.nn.functional.cross_entropy(model(paddle.to_tensor(x)), labels))

    flags = "--feed tuned.pdparams --eval d.npz --freeze 'words.*' --epochs 2"
    report = cli(f"{TRAIN} {flags} --learning-rate 0").json
    assert report["eval"]["loss"] == pytest.approx(loss, 1e-5)
    assert len({loss, *(round(epoch["loss"], 4) for epoch in report["epochs"])}) == 3  # dropout
    cli(f"{TRAIN} {flags}")
    np.testing.assert_array_equal(np.load("w.npz")[model.words.weight.name], model.words.weight)

    paddle.save(text_model(paddle)[0].state_dict(), "second.pdparams")
    assert "created in the same order" in cli("paddle-run m.json --feed second.pdparams").err


def test_files_that_cannot_be_converted(paddle, cli):
    class Unsupported(paddle.nn.Layer):
        def forward(self, x):
            return paddle.lgamma(x)

    save(paddle, Unsupported(), np.ones((2, 3), "f4"))
    outcome = cli("paddle-run m.json")
    assert outcome.status == 2 and "m.json: paddle2onnx cannot convert it: " in outcome.err
    assert "unsupported operators" in outcome.err

    save(paddle, paddle.nn.Linear(3, 2), np.ones((2, 3), "f4"))
    assert "would replace" in cli("paddle-run m.json --save m.pdiparams").err
    assert "holds only weights" in cli("paddle-run m.pdiparams").err
    Path("m.pdiparams").unlink()
    assert "needs its weights beside it, in m.pdiparams" in cli("paddle-run m.json").err
    Path("m.json").write_text(json.dumps({"base_code": {}, "program": 3}))
    assert "m.json: is not a program" in cli("paddle-run m.json").err
