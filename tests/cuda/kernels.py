"""Makes a CPU choose the ATen ops that only a GPU has, so that capture, passes and runtime meet them without one.

Their results are typed by torch's own meta kernels and filled by plain arithmetic. Call it in a rank: it lasts.
"""

import math
import warnings

import torch

aten = torch.ops.aten


def _attend(query, key, value, attn_bias, dropout_p, is_causal, scale, seed):
    """The probabilities, dropout's factors on them, and the scale."""
    scale = scale or 1 / math.sqrt(query.shape[-1])
    scores = query.float() @ key.float().mT * scale + (0 if attn_bias is None else attn_bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return scores.softmax(-1), (draws >= dropout_p) / (1 - dropout_p), scale


def _kernel(op, fill):
    def run(*args, **kwargs):
        declared = op._schema.arguments
        given = {a.name: a.default_value for a in declared} | dict(zip((a.name for a in declared), args)) | kwargs
        typed = op(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        results = [torch.zeros_like(x, device="cpu") if isinstance(x, torch.Tensor) else x for x in typed]
        names = "query key value attn_bias dropout_p is_causal scale".split()  # noqa: SIM905
        fill(results, [given.get(name) for name in names], given, args[0])
        return tuple(results)

    return run


def _forward(results, operands, given, _):
    seed = int(torch.randint(2**31, ())) if given["dropout_p"] else 0
    probabilities, kept, _ = _attend(*operands, seed)
    results[0].copy_(probabilities * kept @ given["value"].float())
    results[2 if len(results) == 4 else 6].fill_(seed)


def _backward(results, operands, given, tangent):
    query, key, value = (tensor.float() for tensor in operands[:3])
    probabilities, kept, scale = _attend(*operands, int(given["philox_seed"].flatten()[0]))
    upstream = tangent.float() @ value.mT * kept
    scores = probabilities * (upstream - (upstream * probabilities).sum(-1, keepdim=True)) * scale
    for result, gradient in zip(
        results, (scores @ key, scores.mT @ query, (probabilities * kept).mT @ tangent.float())
    ):
        result.copy_(gradient)


def use_gpu_ops(attention):
    """`attention` is "flash", "efficient" or "cudnn". Keep the result: the ops go back when it is collected."""
    library = torch.library.Library("aten", "IMPL")
    ops = {name: f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")}
    for name in ops.values():
        library.impl(name, _kernel(getattr(aten, name).default, _forward), "CPU")
        library.impl(f"{name}_backward", _kernel(getattr(aten, f"{name}_backward").default, _backward), "CPU")

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        if attn_mask is None and attention == "flash":
            return getattr(aten, ops["flash"])(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if attn_mask is not None:
            bias = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
            attn_mask = bias.expand(*query.shape[:-1], key.shape[-2])
        op = getattr(aten, ops["cudnn" if attention == "cudnn" else "efficient"])
        return op(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        library.impl("scaled_dot_product_attention", attend, "AutogradCPU")
        library.impl(
            "dropout", lambda x, p, train: aten.native_dropout(x, p, True)[0] if p and train else x, "AutogradCPU"
        )
    return library
