"""The table of what autopar knows about ops, beyond what their schemas and tags declare.

An op that is not here, and not tagged as pointwise, keeps its operands whole and is taken to be nonlinear. That is
always right. Its cost is the bytes that it moves, and the flops that torch's counter gives it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from ..ir.values import Size
from . import einsums, flops
from .einsums import Einsum
from .factors import Factors, Signature


class OperandUse(Enum):
    """How much of its operands an op reads."""

    ALL = auto()
    PICKED = auto()  # no more than it writes
    TYPE = auto()  # only the type of the first, and it fills its result
    NOTHING = auto()  # at most the type of the first, and it leaves its result as allocated


class Linear(Enum):
    """The operands in which an op is linear."""

    FIRST = auto()
    EITHER = auto()  # any one of them, as in a product
    TERMS = auto()  # all its tensors of values together, as in a sum
    GRADIENT = auto()  # the incoming gradient, as in a derivative


@dataclass(frozen=True)
class Rule:
    """What holds for all overloads of an op, and for its in-place form."""

    einsum: Einsum | None = None
    linear: Linear | None = None
    reads: OperandUse = OperandUse.ALL
    #: A matrix product, convolution or attention, whose result is dear to compute again.
    product: bool = False
    flops: Callable[..., Size] | None = None
    exponentials: int = 0  # for each element
    #: It moves or converts elements, and computes none.
    layout: bool = False
    #: It is a view that shows each element of its operand once.
    whole_view: bool = False
    #: It is known to return memory of its own.
    fresh: bool = False
    #: The overloads that give the same result if they write over their first operand.
    in_place: tuple[str, ...] = ()
    #: Its in-place form writes some elements, each without reading another element of that tensor.
    edits: bool = False
    #: On an accelerator it adds, writes or breaks ties in no fixed order, so a second run may give other bits.
    unordered: bool = False
    #: The host reads its operands, and so waits for an accelerator.
    waits: bool = False
    #: It is one of autopar's own, whose result depends on its arguments alone.
    pure: bool = False
    #: It works out where tokens go.
    routes: bool = False
    #: While it runs, it holds this many times the bytes of its results beside them.
    scratch: int = 0


_POINTWISE = Rule(einsums.elementwise)
_REUSES = Rule(einsums.elementwise, fresh=True, in_place=("default",))
_ARITHMETIC = Rule(einsums.elementwise, fresh=True, in_place=("Tensor", "Scalar"))
_COPY = Rule(einsums.elementwise, Linear.FIRST, layout=True)
_VIEW = Rule(linear=Linear.FIRST, layout=True, whole_view=True)
_PRODUCT = Rule(linear=Linear.EITHER, product=True)
_ATTENTION = Rule(einsums.attention, product=True)
_EXPERTS = Rule(einsums.grouped_product, product=True)
_TANH = 3  # exponentials: what torch's CPU kernel costs

_KERNELS = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention fused_attention_overrideable"
_ATTENTIONS = " ".join(f"_scaled_dot_product_{kernel}" for kernel in _KERNELS.split())
_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"
_ACTIVATIONS = "hardtanh hardswish hardsigmoid leaky_relu elu softplus mish softshrink hardshrink _prelu_kernel"
_IMAGES = (
    "avg_pool3d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d "
    "_adaptive_avg_pool2d _adaptive_avg_pool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d"
)


def _backward(names: str) -> str:
    return " ".join(f"{name}_backward" for name in names.split())


#: An op of `aten` goes by its name, and any other by `namespace::name`.
_ROWS: list[tuple[str, Rule]] = [
    # Single elements
    ("add sub", replace(_ARITHMETIC, linear=Linear.TERMS)),
    ("mul", replace(_ARITHMETIC, linear=Linear.EITHER)),
    ("div", replace(_ARITHMETIC, linear=Linear.FIRST)),
    ("masked_fill", replace(_ARITHMETIC, linear=Linear.TERMS, in_place=("Scalar",))),
    ("neg", replace(_REUSES, linear=Linear.FIRST)),
    ("relu sqrt rsqrt sigmoid_backward tanh_backward threshold_backward", _REUSES),
    ("exp gelu silu sigmoid gelu_backward silu_backward", replace(_REUSES, exponentials=1)),
    ("tanh", replace(_REUSES, exponentials=_TANH)),
    ("log erf sin cos", replace(_POINTWISE, exponentials=1)),
    ("pow", replace(_POINTWISE, fresh=True)),
    ("rsub where copy fill complex", replace(_POINTWISE, linear=Linear.TERMS)),
    ("_conj conj_physical native_dropout", replace(_POINTWISE, linear=Linear.FIRST)),
    ("zero floor_divide polar bernoulli uniform normal_functional randint_like log_sigmoid_forward", _POINTWISE),
    (f"{_ACTIVATIONS} {_backward(_ACTIVATIONS)} log_sigmoid_backward native_dropout_backward", _POINTWISE),
    # Factories
    ("zeros_like ones_like full_like rand_like randn_like", replace(_POINTWISE, reads=OperandUse.TYPE)),
    ("empty_like", replace(_POINTWISE, reads=OperandUse.NOTHING)),
    ("zeros ones full rand randn randint new_zeros new_ones new_full", Rule(reads=OperandUse.TYPE)),
    ("empty empty_strided new_empty new_empty_strided", Rule(reads=OperandUse.NOTHING)),
    # Layouts
    ("clone _to_copy", replace(_COPY, fresh=True)),
    ("alias", replace(_COPY, whole_view=True)),
    ("expand", _COPY),
    ("view _unsafe_view reshape", replace(_VIEW, einsum=einsums.reshaped)),
    ("view_copy squeeze", replace(_VIEW, einsum=einsums.reshaped, whole_view=False)),
    ("t transpose permute", replace(_VIEW, einsum=einsums.permuted)),
    ("unsqueeze", replace(_VIEW, einsum=einsums.along)),
    ("repeat", Rule(einsums.repeated, Linear.FIRST, layout=True)),
    ("slice", Rule(einsums.sliced, Linear.FIRST, layout=True)),
    ("slice_backward", Rule(einsums.sliced)),
    ("view_as_real", Rule(einsums.inner(0))),
    ("view_as_complex", Rule(einsums.inner(1))),
    ("unfold unfold_backward", Rule(einsums.windows)),
    ("constant_pad_nd", Rule(einsums.padded, Linear.TERMS)),
    ("tril triu", Rule(einsums.inner(2), Linear.FIRST, edits=True)),
    # Along named dimensions
    ("sum nansum", Rule(einsums.total, Linear.FIRST)),
    ("mean", Rule(einsums.mean, Linear.FIRST)),
    ("cat", Rule(einsums.along, Linear.TERMS, fresh=True)),
    ("stack slice_scatter select_scatter", Rule(einsums.along, Linear.TERMS)),
    ("select cumsum flip roll _fft_c2c _fft_r2c _fft_c2r", Rule(einsums.along, Linear.FIRST)),
    ("linalg_cross", Rule(einsums.along, Linear.EITHER)),
    ("_softmax _log_softmax", Rule(einsums.along, exponentials=1)),
    ("_log_softmax_backward_data", Rule(einsums.along, exponentials=1, fresh=True, in_place=("default",))),
    ("_safe_softmax _softmax_backward_data glu glu_backward select_backward narrow_copy", Rule(einsums.along)),
    ("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind", Rule(einsums.along)),
    ("cumprod logcumsumexp cummax cummin sort topk kthvalue median nanmedian mode", Rule(einsums.along)),
    ("amax amin aminmax max min argmax argmin all any prod logsumexp count_nonzero", Rule(einsums.along)),
    ("var std var_mean std_mean norm linalg_vector_norm", Rule(einsums.along)),
    # Lookups
    ("embedding", Rule(einsums.embedding, Linear.FIRST, OperandUse.PICKED)),
    ("embedding_dense_backward", Rule(einsums.embedding)),
    ("gather index_select", Rule(einsums.indexed, Linear.FIRST, OperandUse.PICKED)),
    ("scatter index_copy index_fill", Rule(einsums.indexed, Linear.TERMS, edits=True)),
    ("scatter_reduce index_reduce", Rule(einsums.indexed)),
    ("index_add", Rule(einsums.index_sum, Linear.TERMS, edits=True)),
    ("scatter_add", Rule(einsums.index_sum, Linear.TERMS)),
    ("index", Rule(einsums.advanced_index, Linear.FIRST, OperandUse.PICKED)),
    ("index_put", Rule(einsums.advanced_index, Linear.TERMS, edits=True)),
    ("_index_put_impl", Rule(edits=True)),
    ("_unsafe_index_put masked_scatter put diagonal_scatter as_strided_scatter", Rule(linear=Linear.TERMS)),
    ("take trace diag_embed", Rule(linear=Linear.FIRST)),
    # Losses
    (f"{_LOSSES} binary_cross_entropy_with_logits", Rule(einsums.loss)),
    (_backward(_LOSSES), Rule(einsums.loss_backward)),
    ("nll_loss_forward", Rule(einsums.class_loss, reads=OperandUse.PICKED)),
    ("nll_loss_backward", Rule(einsums.class_loss, reads=OperandUse.PICKED, fresh=True)),
    ("nll_loss2d_forward nll_loss2d_backward", Rule(einsums.class_loss)),
    # Products
    ("mm", replace(_PRODUCT, einsum=einsums.product("ik,kj->ij"), fresh=True)),
    ("bmm", replace(_PRODUCT, einsum=einsums.product("bik,bkj->bij"), fresh=True)),
    ("addmm", Rule(einsums.product("ik,kj->ij"), product=True, fresh=True)),
    ("baddbmm", Rule(einsums.product("bik,bkj->bij"), product=True)),
    ("mv", Rule(einsums.product("ik,k->i"), Linear.EITHER)),
    ("dot vdot", Rule(einsums.product("k,k->"), Linear.EITHER)),
    ("autopar::add_product_", Rule(product=True, flops=flops.added_product)),
    ("_scaled_mm", Rule(product=True)),
    ("_grouped_mm autopar::grouped_mm", replace(_PRODUCT, flops=flops.grouped_product)),
    ("_scaled_grouped_mm", Rule(product=True, flops=flops.grouped_product)),
    ("transformers::grouped_mm_fallback", replace(_EXPERTS, flops=flops.grouped_product)),
    ("transformers::grouped_mm_fallback_backward", replace(_EXPERTS, flops=flops.grouped_product_backward)),
    (_ATTENTIONS, replace(_ATTENTION, flops=flops.attention)),
    (_backward(_ATTENTIONS), replace(_ATTENTION, flops=flops.attention_backward)),
    ("autopar::mask_blocks", Rule(waits=True)),
    ("autopar::block_attention", Rule(einsums.block_attention, product=True, flops=flops.attention)),
    ("autopar::block_attention_backward", Rule(einsums.block_attention, product=True, flops=flops.attention_backward)),
    ("autopar::count_routes autopar::outgoing autopar::incoming", Rule(pure=True, routes=True)),
    ("autopar::sum_rows autopar::spread_rows", Rule(linear=Linear.FIRST, pure=True)),
    ("autopar::to_experts autopar::from_experts", Rule(linear=Linear.EITHER)),
    ("autopar::positions", Rule(pure=True)),
    ("autopar::mask_spans", Rule(waits=True, pure=True)),
    ("autopar::attention", replace(_ATTENTION, flops=flops.attention, scratch=3)),
    ("autopar::attention_backward", replace(_ATTENTION, flops=flops.attention_backward, scratch=3)),
    # Layers
    ("convolution", Rule(einsums.convolution, product=True)),
    ("convolution_backward", Rule(einsums.convolution)),
    ("native_group_norm_backward", Rule(einsums.batched_backward)),
    ("avg_pool2d im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle", Rule(einsums.batched, Linear.FIRST)),
    (f"{_IMAGES} {_backward(_IMAGES)} avg_pool2d_backward native_group_norm", Rule(einsums.batched)),
    ("native_batch_norm native_batch_norm_backward cudnn_batch_norm miopen_batch_norm", Rule(einsums.batch_norm)),
    ("_native_batch_norm_legit_no_training _batch_norm_no_update", Rule(einsums.batch_norm)),
    ("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward", Rule(einsums.layer_norm)),
]

_UNORDERED = (
    "scatter scatter_add scatter_reduce index_add index_copy index_reduce index_put _index_put_impl _unsafe_index_put "
    "put cumsum cumprod logcumsumexp sort topk kthvalue median nanmedian mode"
)

RULES = {name: replace(rule, unordered=name in _UNORDERED.split()) for names, rule in _ROWS for name in names.split()}
assert len(RULES) == sum(len(names.split()) for names, _ in _ROWS), "an op has two rows"


@functools.cache
def rule_for(op: Any) -> Rule:
    """Return the rule of an operator, or of anything else that a graph may call."""
    if not hasattr(op, "overloadpacket"):
        return Rule()
    name = op.overloadpacket.__name__
    key = name.removesuffix("_") if op.namespace == "aten" else f"{op.namespace}::{name}"
    rule = RULES.get(key, Rule())
    if op.namespace == "aten" and torch.Tag.pointwise in op.tags:  # also `max` and `min`, if given two tensors
        rule = replace(rule, einsum=einsums.elementwise)
    if "_backward" in name and (op.namespace == "aten" or key in RULES):
        rule = replace(rule, linear=Linear.GRADIENT)
    return rule


def is_foreign(op: Any) -> bool:
    """Whether this is a custom op of which the table knows nothing."""
    return hasattr(op, "overloadpacket") and op.namespace != "aten" and not (rule_for(op).product or rule_for(op).pure)


def factors_of(node: fx.Node) -> Factors | None:
    """Return how a call can be cut into parts, or None if it cannot."""
    einsum = rule_for(node.target).einsum
    if einsum is None:
        return None
    call = Signature(node)
    return None if all(shape is None for shape in call.results) else einsum(call)


def reads_values(node: fx.Node) -> list[fx.Node]:
    """Return the operands whose values the op reads, and not only their types."""
    template = node.args[0] if node.args and reads_only_type(node.target) else None
    return [source for source in node.all_input_nodes if source is not template]


def reads_only_type(op: Any) -> bool:
    """Whether an op makes a new tensor, and at most takes its type from its first operand."""
    return rule_for(op).reads in (OperandUse.TYPE, OperandUse.NOTHING)
