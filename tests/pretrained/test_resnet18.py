"""The bundled resnet18 with timm's weights, against PyTorch."""

import numpy as np
import pytest

pytestmark = pytest.mark.pretrained


def torch_resnet18(x, weights):
    from torch.nn import functional

    def layer(x, conv, norm, stride):
        filters = weights[f"{conv}.weight"]
        y = functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(y, *(weights[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def run_both(cli, weights_file, dtype):
    """Ours and PyTorch's: the logits, and the gradient of the image and of all that is learnt."""
    import torch
    from safetensors.torch import load_file

    rng = np.random.default_rng(0)
    x, dy = (
        rng.normal(size=(1, 3, 224, 224)).astype(dtype),
        rng.normal(size=(1, 1000)).astype(dtype),
    )
    np.savez("image.npz", **{"x": x, "logits@GRAD": dy})
    line = f"paddle-run resnet18 --backward --dtype {dtype} --feed image.npz --save out.npz --feed"
    outcome = cli(line, weights_file)
    assert outcome.status == 0, outcome.err

    tensors = {name: t.to(getattr(torch, dtype)) for name, t in load_file(weights_file).items()}
    tensors["x"] = torch.from_numpy(x)
    learnt = [name for name in tensors if name == "x" or name.endswith(("weight", "bias"))]
    for name in learnt:
        tensors[name].requires_grad_()
    logits = torch_resnet18(tensors["x"], tensors)
    logits.backward(torch.from_numpy(dy))
    expected = {f"{name}@GRAD": tensors[name].grad.numpy() for name in learnt}
    return dict(np.load("out.npz")), expected | {"logits": logits.detach().numpy()}


def test_logits_and_gradients_agree_with_pytorch(cli, resnet_weights):
    ours, expected = run_both(cli, resnet_weights, "float64")
    assert set(ours) == set(expected) and len(ours) == 64
    for name, wanted in expected.items():
        assert abs(ours[name] - wanted).max() <= 1e-10 * abs(wanted).max(), name


def test_logits_agree_in_float32(cli, resnet_weights):
    ours, expected = run_both(cli, resnet_weights, "float32")
    np.testing.assert_allclose(ours["logits"], expected["logits"], rtol=0, atol=1e-4)
