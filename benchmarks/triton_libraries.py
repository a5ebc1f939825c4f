"""Checks the differentiable functions of liger-kernel and fla-core on the CPU, in bfloat16.

Each is checked as it is, and then with two rows of its first gradient 5% off. Sizes are odd, and
what takes `cu_seqlens` is checked packed too. Needs the `triton` extra, and:

    pip install --no-deps liger-kernel fla-core einops
    python benchmarks/triton_libraries.py ['liger*' ...] [-v]
"""

import argparse
import inspect
import time
import warnings
from collections import Counter
from fnmatch import fnmatch
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F

from paddle_netop.engine import InputError, gradcheck
from paddle_netop.kernels.errors import UserCodeError

TOKENS, HEADS, KEY, VALUE = 70, 2, 20, 24
ROWS, WIDTH, CLASSES = 7, 37, 53
FINE = 1e-5


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (scale * torch.randn(*shape)).to(dtype).requires_grad_()


def mapped(function, *shape, dtype=torch.bfloat16):
    return function(torch.randn(*shape)).to(dtype).requires_grad_()


def labels(rows=ROWS):
    return torch.randint(CLASSES, (rows,)).index_fill(0, torch.tensor(2), -100)


def rotations(*shape):
    angles = torch.randn(*shape[:-1], shape[-1] // 2).repeat(*[1] * (len(shape) - 1), 2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def liger_cases():
    """By name: the arguments, and each set of options."""
    x, w, head = (
        partial(normal, ROWS, WIDTH),
        partial(normal, WIDTH),
        partial(normal, CLASSES, WIDTH, scale=0.3),
    )
    logs = partial(mapped, lambda z: z.log_softmax(-1), ROWS, CLASSES)
    chances = partial(mapped, lambda z: z.softmax(-1), ROWS, CLASSES)
    heads, single = partial(normal, 1, HEADS, 19, 16), partial(normal, dtype=torch.float32)
    losses = [
        {},
        {"label_smoothing": 0.1, "softcap": 3.0, "lse_square_scale": 0.01},
        {"reduction": "none"},
    ]
    norms = [{}, {"casting_mode": "gemma", "offset": 1.0}, {"casting_mode": "none"}]
    norms = [options | {"in_place": False} for options in norms]
    return {
        "cross_entropy": (lambda: [normal(ROWS, CLASSES), labels()], losses),
        "fused_linear_cross_entropy": (
            lambda: [x(), head(), labels(), normal(CLASSES)],
            losses[:2],
        ),
        "fused_linear_jsd": (
            lambda: [x(), head(), x().detach(), head().detach()],
            [{}, {"jsd_beta": 0.1, "temperature": 2.0}],
        ),
        "fused_linear_kl_div": (lambda: [x(), head(), chances().detach()], [{}]),
        "jsd": (lambda: [logs(), logs().detach()], [{}, {"beta": 0.0}, {"beta": 1.0}]),
        "kl_div": (
            lambda: [logs(), chances().detach()],
            [{}, {"reduction": "batchmean"}, {"reduction": "none"}],
        ),
        "tvd": (lambda: [chances(), chances().detach()], [{}, {"reduction": "none"}]),
        "geglu": (lambda: [x(), x()], [{}]),
        "swiglu": (lambda: [x(), x()], [{}]),
        "relu_squared": (lambda: [x()], [{}]),
        "softmax": (lambda: [x()], [{}]),
        "sparsemax": (lambda: [x()], [{}, {"dim": 0}]),
        "layer_norm": (lambda: [x(), w(), w(), 1e-5], [{}]),
        "group_norm": (lambda: [normal(3, 6, 19), normal(6), normal(6), 6, 3, 1e-5], [{}]),
        "rms_norm": (lambda: [x(), w(), 1e-6], norms),
        "fused_add_rms_norm": (lambda: [x(), x(), w(), 1e-6], norms),
        "modulated_rms_norm": (lambda: [x(), w(), x(), x()], norms),
        "poly_norm": (lambda: [x(), normal(3), normal(())], [{"in_place": False}]),
        "dyt": (lambda: [x(), normal(1), w(), w()], [{}]),
        "rope": (lambda: [heads(), heads(), *rotations(1, 19, 16)], [{}]),
        "qwen2vl_mrope": (lambda: [heads(), heads(), *rotations(3, 1, 19, 16), [2, 3, 3]], [{}]),
        "multi_token_attention": (
            lambda: [normal(1, 2, 11, 11), normal(2, 2, 3, 3), normal(2)],
            [{"padding": 1}],
        ),
        "fused_neighborhood_attention": (
            lambda: [heads(), heads(), heads()],
            [{}, {"kernel_size": 3, "dilation": 2}],
        ),
        "attn_res": (lambda: [normal(3, 1, ROWS, WIDTH), w(scale=0.3), w()], [{}]),
        "mhc_coeffs": (
            lambda: [
                normal(1, 5, 4, 19),
                normal(76, 24, scale=0.1),
                single(24),
                *(single(()) for _ in range(3)),
            ],
            [{}],
        ),
        "mhc_pre": (lambda: [normal(1, 5, 4, 19), single(1, 5, 4)], [{}]),
        "mhc_post_res": (
            lambda: [normal(1, 5, 4, 19), normal(1, 5, 19), single(1, 5, 4), single(1, 5, 4, 4)],
            [{}],
        ),
    }


def module_cases():
    x, w = partial(normal, 1, ROWS, WIDTH), partial(normal, WIDTH)
    rows, head = partial(normal, ROWS, WIDTH), partial(normal, CLASSES, WIDTH, scale=0.3)
    halves = lambda: [part[:, :8] for part in rotations(19, 16)]  # noqa: E731
    return {
        **{
            f"activations.{name}": (lambda: [x()], [{}])
            for name in ("sigmoid", "logsigmoid", "swish", "sqrelu", "elu_p1")
        },
        **{f"activations.{name}": (lambda: [x(), x()], [{}]) for name in ("swiglu", "sigmoidglu")},
        "activations.swiglu_linear": (lambda: [x(), x(), head(), normal(CLASSES)], [{}]),
        "norm.l2norm.l2norm": (lambda: [x()], [{}]),
        "norm.layernorm.layer_norm": (lambda: [x(), w(), w(), x()], [{}, {"prenorm": True}]),
        "norm.layernorm.rms_norm": (lambda: [x(), w(), None], [{}]),
        "norm.fused_norm_gate.rms_norm_gated": (
            lambda: [x(), x(), w(), None],
            [{}, {"activation": "sigmoid"}],
        ),
        "fused_cross_entropy.cross_entropy_loss": (
            lambda: [normal(ROWS, CLASSES), labels()],
            [{}, {"label_smoothing": 0.1, "logit_scale": 0.5}],
        ),
        "fused_linear_cross_entropy.fused_linear_cross_entropy_loss": (
            lambda: [rows(), labels(), head()],
            [{}],
        ),
        "fused_kl_div.fused_kl_div_loss": (
            lambda: [rows(), rows().detach(), head(), head().detach()],
            [{}],
        ),
        "rotary.rotary_embedding": (
            lambda: [normal(1, 19, HEADS, 16), *halves()],
            [{}, {"interleaved": True}],
        ),
        "token_shift.token_shift": (lambda: [x()], [{}]),
        "causal_conv1d.causal_conv1d": (
            lambda: [x(), normal(WIDTH, 4), w()],
            [{}, {"activation": "silu"}],
        ),
    }


def sequence_inputs(name, function):
    """fla names its arguments alike throughout, so they are made by name."""
    lead, single = (1, TOKENS, HEADS), torch.float32
    unit = partial(mapped, partial(F.normalize, dim=-1), *lead, KEY)
    decay = partial(mapped, lambda z: F.logsigmoid(z + 3), *lead, dtype=single)
    share = partial(mapped, torch.sigmoid, *lead)
    by_channel = any(word in name for word in ("_gla", "kda", "gsa")) and "simple" not in name
    makers = {
        **dict.fromkeys(["q", "k", "r", "p"], unit),
        **dict.fromkeys(["gk", "w"], partial(decay, KEY)),
        **dict.fromkeys(["a", "b"], partial(normal, *lead, KEY, scale=0.1)),
        **dict.fromkeys(["beta", "beta_atk"], share),
        "g": partial(decay, KEY) if by_channel else decay,
        "g_atk": decay,
        "v": partial(normal, *lead, VALUE),
        "s": partial(normal, *lead, KEY),
        "u": partial(normal, HEADS, KEY),
        "layer_idx": lambda: 1,
        "num_layers": lambda: 4,
    }
    parameters = inspect.signature(function).parameters
    needed = [key for key, p in parameters.items() if p.default is p.empty and key != "kwargs"]
    optional = [key for key in ("beta", "g") if key in parameters and key not in needed]
    optional += ["gk"] * (name == "fused_recurrent_gla")
    if not needed or not set(needed) <= makers.keys():
        return None
    return lambda: {key: makers[key]() for key in (*needed, *optional)}


def cases():
    """Each as a name, a function, what makes its arguments, and its options."""
    liger = import_module("liger_kernel.transformers.functional")
    for name, (arguments, each) in liger_cases().items():
        for options in each:
            yield f"liger.{name}", getattr(liger, f"liger_{name}"), arguments, options
    for name, (arguments, each) in module_cases().items():
        module, _, function = name.rpartition(".")
        for options in each:
            yield (
                f"fla.{function}",
                getattr(import_module(f"fla.modules.{module}"), function),
                arguments,
                options,
            )
    ops = import_module("fla.ops")
    for name in ops.__all__:
        function = getattr(ops, name)
        if "gdn" not in name and (arguments := sequence_inputs(name, function)):
            yield f"fla.{name}", function, arguments, {}
            if "cu_seqlens" in inspect.signature(function).parameters:
                yield (
                    f"fla.{name}",
                    function,
                    arguments,
                    {"cu_seqlens": torch.tensor([0, 3, TOKENS])},
                )


class TwoRowsOff(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, dy):
        rows = dy.reshape(-1, dy.shape[-1]).clone()
        rows[3:5] *= 1.05
        return rows.view(dy.shape)


def check(function, arguments, options, is_planted):
    torch.manual_seed(0)
    given = arguments()
    names, inputs = (list(given), list(given.values())) if isinstance(given, dict) else ([], given)

    def forward(first, *rest):
        values = [TwoRowsOff.apply(first) if is_planted else first, *rest]
        return (
            function(**dict(zip(names, values)), **options)
            if names
            else function(*values, **options)
        )

    return gradcheck(forward, inputs, wrt=0 if is_planted else None, contracts=not is_planted)


def outcome(report):
    if any(row.verdict == "fail" for row in report.inputs):
        return "wrong gradient"
    if report.verdict == "fail":
        return "broken contract"
    finest = max((row.resolution.formula for row in report.inputs if row.resolution), default=0)
    return "coarse pass" if report and finest > FINE else str(report.verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report")
    given, tally = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for name, function, arguments, options in cases():
        if not any(fnmatch(name, pattern) for pattern in given.patterns):
            continue
        label, start = (
            " ".join(
                [name, *(f"{k}={v}" if k != "cu_seqlens" else "packed" for k, v in options.items())]
            ),
            time.perf_counter(),
        )
        try:
            report = check(function, arguments, options, is_planted=False)
        except (UserCodeError, InputError) as error:
            tally["does not run"] += 1
            print(f"{label}: does not run: {str(error).splitlines()[0][:150]}", flush=True)
            if given.verbose and isinstance(error, UserCodeError):
                print(error.user_traceback())
            continue
        seconds, result = time.perf_counter() - start, outcome(report)
        tally[result] += 1
        if result in ("pass", "coarse pass", "broken contract"):
            planted = check(function, arguments, options, is_planted=True).verdict
            tally[f"planted fault: {planted}"] += 1
            result += f", planted fault: {planted}"
        print(f"{label}: {result}, {seconds:.0f} s  {report.cause or report.reason}", flush=True)
        if given.verbose:
            print(report)
    print(*(f"{count} {what}" for what, count in tally.most_common()), sep="\n")


if __name__ == "__main__":
    main()
