"""Modules that PyTorch has exported must train here as they do there."""

import numpy as np
import pytest

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]
TRAIN = "paddle-run m.onnx --train --head cross-entropy --feed d.npz --epochs 5 --json"
EXPORTERS = {
    "dynamo": {"optimize": False},
    "dynamo, optimised": {},
    "older": {"dynamo": False, "do_constant_folding": False},
    "older, folded": {"dynamo": False},
}
IDS = np.random.default_rng(0).integers(11, size=(6, 5))


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def language_model(torch, padding=None):
    """With a tied head, a table that is never called, a mask, and layers that start out equal."""
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Embedding(11, 8, padding), nn.BatchNorm1d(5), nn.LayerNorm(8), nn.Linear(8, 8)
            )
            self.shared, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
            self.head = nn.Linear(8, 11)
            self.head.weight = self.shared.weight = self.body[0].weight
            self.register_buffer("mask", torch.ones(5, 8).tril(3))

        def forward(self, x):
            return self.head(self.norm(self.body(x).tanh()) * self.mask)

    return Net().eval()


def export(torch, module, exporter, x=IDS):
    torch.onnx.export(
        module,
        (torch.tensor(x),),
        "m.onnx",
        input_names=["x"],
        verbose=False,
        **EXPORTERS[exporter],
    )
    np.savez("d.npz", x=x, label=IDS)


def assert_trains_alike(torch, module, outcome):
    optimizer = torch.optim.SGD(module.parameters(), 0.02, 0.9)
    for epoch in outcome.json["epochs"]:
        scores = module(torch.tensor(IDS)).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(IDS).flatten())
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        assert epoch["loss"] == pytest.approx(loss.item(), 1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_only_parameters_train_and_tied_ones_as_one(exporter, torch, cli):
    module = language_model(torch, padding=3 if "dynamo" in exporter else None)
    export(torch, module, exporter)
    outcome = cli(TRAIN)
    assert ("folded or merged" in outcome.err) == ("," in exporter)
    assert ("these will train: 'body.*'" in outcome.err) == ("older" in exporter)
    assert exporter != "dynamo" or not outcome.err
    assert_trains_alike(torch, module, outcome)


@pytest.mark.parametrize("part", ["body", "head"])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_weight_is_frozen_by_each_of_its_names(exporter, part, torch, cli):
    export(torch, module := language_model(torch), exporter)
    getattr(module, part).requires_grad_(False)
    assert_trains_alike(torch, module, cli(f"{TRAIN} --freeze '{part}.*'"))


def test_a_tied_weight_is_fed_by_each_of_its_names(torch, cli):
    export(torch, module := language_model(torch), "dynamo")
    table = module.head.weight.data.normal_().numpy()
    for name in "body.0.weight", "shared.weight", "head.weight":
        np.savez("w.npz", x=IDS, **{name: table})
        assert "not used" not in cli("paddle-run m.onnx --feed w.npz --save y.npy").err
        np.testing.assert_allclose(np.load("y.npy"), module(torch.tensor(IDS)).detach(), 1e-4, 1e-4)
    np.savez("w.npz", **{"body.0.weight": table, "head.weight": -table})
    assert "differ, but the net has them tied" in cli("paddle-run m.onnx --feed w.npz").err


@pytest.mark.parametrize("exporter", ["dynamo", "dynamo, optimised"])
def test_a_folded_batch_norm_is_noted(exporter, torch, cli):
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)).eval()
    export(torch, module, exporter, np.ones((1, 2, 2, 2), "f4"))
    notes = cli("paddle-run m.onnx --backward").err
    assert ("folded a batch norm into '0.weight'" in notes) == (exporter != "dynamo")


def test_a_batch_norm_that_was_exported_in_training_mode_learns_from_the_batch(torch, cli):
    export(torch, module := language_model(torch).train(), "dynamo")
    assert_trains_alike(torch, module, cli(f"{TRAIN} --save w.npz"))
    found = np.load("w.npz")["body.1.running_mean"]
    np.testing.assert_allclose(found, module.body[1].running_mean, 1e-4, 1e-6)


def test_a_parameter_that_the_exporter_left_out_is_noted(torch, cli):
    module = torch.nn.Sequential(torch.nn.Embedding(11, 8), torch.nn.Conv1d(5, 5, 1))
    module.append(torch.nn.Linear(8, 11))[1].bias.data.zero_()
    export(torch, module.eval(), "dynamo, optimised")
    assert "left out '1.bias', which cannot train" in cli(TRAIN).err


def test_gradients_at_kinks_follow_the_recorded_call(torch, cli):
    functional = torch.nn.functional

    class Kinks(torch.nn.Module):
        def forward(self, x):
            clips = x.clamp(0, 6), functional.relu6(x), functional.hardtanh(x), x.clamp(min=x * 0)
            extremes = x.max(1).values, x.amax(1), x.min(0).values, x.max(), x.maximum(x.flip(0))
            parts = *clips, *extremes, x.norm(dim=1), x.detach() * x, functional.hardsigmoid(x - 3)
            return sum((k + 1) * part.sum() for k, part in enumerate(parts))

    x = torch.tensor([[0.0, 0, 0], [1, 6, 6], [0, -1, 6]], requires_grad=True)
    export(torch, Kinks(), "dynamo", x.detach().numpy())
    Kinks()(x).backward()
    cli("paddle-run m.onnx --feed d.npz --backward --fetch x@GRAD --save dx.npy")
    np.testing.assert_allclose(np.load("dx.npy"), x.grad, 1e-5)
    assert cli("paddle-gradcheck net m.onnx").status == 0
