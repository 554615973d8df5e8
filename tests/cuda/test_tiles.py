"""Attention by tiles on a GPU's own kernels."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from autopar.kernels.attention import ATTENTION, ATTENTION_BACKWARD
from tests.context.test_tiles import AS_IT_IS, in_parts

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def operands(dtype, length):
    torch.manual_seed(0)
    return [torch.randn(2, heads, length, 64, device="cuda").to(dtype) for heads in (4, 2, 2, 4)]


@pytest.mark.parametrize("window", [300, 3001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tiles_are_as_close_as_one_call(dtype, window):
    *given, gradient = operands(dtype, 3001)
    mask = torch.ones(1, 1, 3001, 3001, dtype=torch.bool, device="cuda").tril().triu(1 - window)

    def whole(dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in given]
        result = scaled_dot_product_attention(*leaves, mask, enable_gqa=True)
        return result, *torch.autograd.grad(result, leaves, gradient.to(dtype))

    for found, plain, exact in zip(in_parts(given, gradient, mask, 2), whole(dtype), whole(torch.float64)):
        assert (found - exact).norm() <= 3 * (plain - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_backward_drops_the_scores_that_forward_did(dtype):
    """The result is linear in the values, so both products are equal if the same scores count."""
    *given, _ = operands(dtype, 1000)
    shared = [], None, torch.tensor(5), 1000, 1000, 1, 0, "all", AS_IT_IS, True, 0.5, None
    result, logsumexp = ATTENTION(*given, None, None, *shared)
    for_value = ATTENTION_BACKWARD(result, *given, result, logsumexp, *shared)[2]
    assert (for_value.float() * given[2]).sum().item() == pytest.approx(result.float().square().sum().item(), rel=0.01)
