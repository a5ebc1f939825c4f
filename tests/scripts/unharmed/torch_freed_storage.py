import torch
from common import show


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, spent):
        return 3 * x

    @staticmethod
    def backward(ctx, dy):
        return 3 * dy, None


x, spent = torch.linspace(0, 1, 4096).requires_grad_(), torch.ones(1 << 20)
spent.untyped_storage().resize_(0)
for given in None, spent:
    y = Triple.apply(hidden := x + 1, given)
    hidden.untyped_storage().resize_(0)
    y.square().sum().backward()
show(x.grad)
