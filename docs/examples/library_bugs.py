"""Faults in liger-kernel 0.8.7 and fla-core 0.6.2. Without a GPU, run it under `script`."""

import torch
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.ops import fused_recurrent_kda
from liger_kernel.transformers import functional as liger

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)


def second_backward(name, function):
    """Two backward passes over one graph must give the same."""
    x = torch.randn(8, 32, requires_grad=True)
    loss = 2 * function(x + 0).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0].clone() for _ in range(2))
    print(f"{name}: the second is {(second - first).norm() / first.norm():.0%} from the first")


head, labels = torch.randn(16, 32), torch.randint(16, (8,))
second_backward("swiglu", lambda x: liger.liger_swiglu(x, x + 1))
second_backward("liger's loss", lambda x: liger.liger_fused_linear_cross_entropy(x, head, labels))
second_backward("fla's loss", lambda x: fused_linear_cross_entropy_loss(x, labels, head))

q, k, v, g = (torch.randn(1, 4, 1, 16, requires_grad=True) for _ in range(4))
output, _ = fused_recurrent_kda(q, k, v, -g.exp(), torch.rand(1, 4, 1))
print(f"fused_recurrent_kda: its output requires a gradient: {output.requires_grad}")
