import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + at, inside, 0).to(tl.float32)
    tl.store(y_ptr + at, x * tl.rsqrt(tl.sum(x * x) / width + 1e-6), inside)


@triton.jit
def backward_kernel(x_ptr, dy_ptr, dx_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + at, inside, 0).to(tl.float32)
    dy = tl.load(dy_ptr + at, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / width + 1e-6)
    mean = tl.sum(dy * x) / BLOCK  # the bug: this should be `width`
    tl.store(dx_ptr + at, scale * (dy - x * mean * scale * scale), inside)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        y, (rows, width) = torch.empty_like(x), x.shape
        forward_kernel[rows,](x, y, width, triton.next_power_of_2(width))
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx, (rows, width) = torch.empty_like(x), x.shape
        backward_kernel[rows,](x, dy.contiguous(), dx, width, triton.next_power_of_2(width))
        return dx


torch.manual_seed(0)
forward = RMSNorm.apply
inputs = [torch.randn(8, 1000, dtype=torch.bfloat16)]
