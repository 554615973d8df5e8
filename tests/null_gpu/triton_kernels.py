"""A Triton kernel, wrapped in each of the ways that libraries do. Only a CUDA build of torch can import this."""

import torch
import triton
import triton.language as tl

_BLOCK = 128


@triton.jit
def double_kernel(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets, offsets < count), offsets < count)


def launch(source, target, kernel=double_kernel):
    kernel[(triton.cdiv(source.numel(), _BLOCK),)](source.contiguous(), target, source.numel(), _BLOCK)
    return target


class Function(torch.autograd.Function):
    """As in Liger."""

    @staticmethod
    def forward(ctx, x):
        return launch(x, x.new_empty(x.shape))

    @staticmethod
    def backward(ctx, tangent):
        return launch(tangent, tangent.new_empty(tangent.shape))


@torch.library.triton_op("null_gpu::double", mutates_args=())
def triton_op(x: torch.Tensor) -> torch.Tensor:
    return launch(x, x.new_empty(x.shape), torch.library.wrap_triton(double_kernel))


triton_op.register_autograd(lambda ctx, tangent: triton_op(tangent))


@torch.library.custom_op("null_gpu::double_into", mutates_args=["target"])
def double_into(source: torch.Tensor, target: torch.Tensor) -> None:
    launch(source, target)


@torch.library.custom_op("null_gpu::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return launch(x, x.new_empty(x.shape))


doubled.register_fake(lambda x: x.new_empty(x.shape))


class Writing(torch.autograd.Function):
    """As in flash-attn, whose backward fills the gradients that it is handed."""

    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, tangent):
        double_into(tangent, gradient := tangent.new_empty(tangent.shape))
        return gradient


class Doubling(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        self.double = {"function": Function.apply, "triton_op": triton_op, "writing": Writing.apply}[how]

    def forward(self, x):
        return self.double(x)
