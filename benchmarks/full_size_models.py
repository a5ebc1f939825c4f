"""Real architectures at their real sizes, with random weights. Needs transformers.

As a script, it exports the model that a folder is named after into that folder.
"""

import logging
import math
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.whisper.modeling_whisper import WhisperEncoder


def tokens(words, batch, length):
    """Each sentence is seven tokens shorter than the one before."""
    lengths = length - 7 * torch.arange(batch)[:, None]
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(words, (batch, length)), "attention_mask": mask}


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def distilgpt2():
    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    return transformers.GPT2LMHeadModel(config), tokens(config.vocab_size, 4, 128)


def distilbert(batch=8, length=128):
    config = transformers.DistilBertConfig()
    model = transformers.DistilBertForSequenceClassification(config)
    return model, tokens(config.vocab_size, batch, length)


def vit_base():
    config = transformers.ViTConfig(num_labels=1000)
    return transformers.ViTForImageClassification(config), images(2)


def whisper_tiny():
    """Its encoder, on 30 seconds of speech, which are 1,500 positions."""
    return WhisperEncoder(transformers.WhisperConfig()), {
        "input_features": torch.randn(2, 80, 3000)
    }


def resnet50():
    config = transformers.ResNetConfig(num_labels=1000)
    return transformers.ResNetForImageClassification(config), images(8)


def convnext_tiny():
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    return transformers.ConvNextForImageClassification(config), images(4)


def wav2vec2_base():
    """On five seconds of speech."""
    config = transformers.Wav2Vec2Config(mask_time_prob=0.0)
    return transformers.Wav2Vec2ForCTC(config), {"input_values": torch.randn(1, 80_000)}


BUILDERS = distilgpt2, distilbert, vit_base, whisper_tiny, resnet50, convnext_tiny, wav2vec2_base
MODELS = {f.__name__: f for f in BUILDERS}
MODELS["distilbert_short"] = lambda: distilbert(batch=2, length=16)


class WithLoss(torch.nn.Module):
    """The mean square is taken about 1, since a last layer norm fixes the one about 0."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return (self.model(**dict(zip(self.names, inputs)))[0] - 1).square().mean()


def build(name):
    """The module and its inputs, which are the same in every process."""
    torch.manual_seed(0)
    model, feed = MODELS[name]()
    for parameter in model.parameters():  # an exporter may merge those that are equal
        parameter.data += 1e-3 * torch.randn_like(parameter)
    # An exported file does not say which parameters are frozen, so none is.
    return WithLoss(model, list(feed)).eval().requires_grad_(), feed


def convolution_backward_flops(dy, _x, filters, *others, out_shape):
    """PyTorch's own count of the filters' gradient ignores groups."""
    wanted = others[-1][:2]
    return 2 * math.prod(dy) * math.prod(filters[1:]) * sum(wanted)


def export(folder, count_flops):
    """Writes model.onnx and feed.npz. Gives the weights' bytes, and a step's flops in products."""
    module, feed = build(folder.name)
    arguments = module, tuple(feed.values()), folder / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(feed), "output_names": ["loss"]}
        torch.onnx.export(*arguments, **names, optimize=False, verbose=False)
    np.savez(folder / "feed.npz", **feed)
    counts = {torch.ops.aten.convolution_backward: convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=counts)
    with sdpa_kernel(SDPBackend.MATH), counter:
        if count_flops:
            module(*feed.values()).backward()
    return sum(parameter.nbytes for parameter in module.parameters()), counter.get_total_flops()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(*export(Path(sys.argv[1]), "--flops" in sys.argv))
