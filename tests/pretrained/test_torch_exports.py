"""What PyTorch's exporter really writes, against PyTorch's values and gradients."""

import numpy as np
import pytest
from onnx_import.models import run

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]


def cnn(torch):
    nn = torch.nn
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Conv2d(8, 8, 2, padding="same", groups=8),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.ConvTranspose2d(8, 16, 3, stride=2, output_padding=1, groups=2),
        nn.PReLU(16),
        nn.AvgPool2d(3, 2, padding=1, ceil_mode=True),
        nn.PixelShuffle(2),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ReflectionPad2d(1),
        nn.Hardswish(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    )
    return layers, torch.randn(2, 3, 20, 23)


def encoder(torch):
    nn = torch.nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(30, 8), nn.Embedding(20, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

        def forward(self, ids):
            present = ids.ne(0)
            x = self.words(ids) + self.places((present.int().cumsum(1) * present).long())
            heads = (
                self.layer(x, src_key_padding_mask=~present).unflatten(2, (2, 4)).transpose(1, 2)
            )
            attend = nn.functional.scaled_dot_product_attention
            masked = attend(heads, heads, heads, present[:, None, None])
            y = attend(masked, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
            return nn.functional.normalize(y.masked_fill(~present[..., None], 0).sum(1))

    return Encoder(), torch.tensor([[5, 29, 5, 1, 0], [7, 3, 0, 0, 0]])


@pytest.mark.parametrize(
    "build, opset", [(cnn, 11), (cnn, 13), (cnn, 20), (encoder, 14), (encoder, 17), (encoder, 20)]
)
def test_an_export_agrees_with_its_module(build, opset, tmp_path):
    import torch

    torch.manual_seed(0)
    module, x = build(torch)
    path = tmp_path / "model.onnx"
    for parameter in module.parameters():  # the exporter merges equal ones
        parameter.data += torch.randn_like(parameter) / 10
    torch.onnx.export(
        module.eval(),
        x[:1],
        path,
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": {0: "batch"}},
        opset_version=opset,
        do_constant_folding=False,
        dynamo=False,
    )
    y = module(x)
    dy = torch.randn_like(y)
    y.backward(dy)

    ours = run(path, {"x": x.numpy(), "y@GRAD": dy.numpy()}, backward=True)
    np.testing.assert_allclose(ours["y"], y.detach(), atol=1e-5)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(ours[f"{name}@GRAD"], parameter.grad, atol=1e-5, err_msg=name)
