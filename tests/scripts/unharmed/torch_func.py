import torch
from common import Gate, show

torch.manual_seed(0)
per_example = torch.vmap(torch.func.grad(lambda w, x: Gate.apply(x, w).sum()), (None, 0))
show(per_example(torch.randn(16), torch.randn(3, 8, 16)))
