"""Writes small models at random, out of views, writes, aliases, buffers, custom functions and arithmetic on sizes."""

import math
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

WIDTH, LAYERS = 6, 4

# In all of these, `h` is the activation, [rows, length, WIDTH], and `n` its length.
_VIEWS = (
    *("{}", "{}.transpose(0, -1)", "{}[..., :3]", "{}[..., 1::2]", "{}[0:1]", "{}.unsqueeze(1)", "{}.detach()"),
    *("{}.data", "{}.chunk(2, -1)[-1]", "{}.narrow(-1, 0, 1)", "{}.mT", "{}.view_as({0})", "{}[..., 0, :][None]"),
)
_WHOLE_VIEWS = ("h.flatten(0, 1)", "h[:, 1:]", "h.diagonal(0, 1, 2)", "h.unflatten(-1, (2, 3))", "h[:, n // 2 :]", "h")
_WRITES = (
    *("mul_(0.9)", "add_(0.1)", "relu_()", "clamp_(-0.5, 0.5)", "neg_()", "tril_()", "fill_(0.25)", "sub_(v.mean())"),
    *("masked_fill_(v > 0.2, 0.0)", "copy_(v.flip(-1))", "lerp_(v.flip(0), 0.3)", "add_(v.sin().detach(), alpha=0.5)"),
)
_BUFFERS = ("self.mean", "self.mean.data", "self.layers[1].twin", "self.table[1]", "self.table.T[:, 0]", "self.plain")
_UPDATES = (
    *(
        "mul_(0.9).add_(m, alpha=0.1)",
        "lerp_(m, 0.2)",
        "copy_(m)",
        "add_(m).div_(2).clamp_(-1, 1)",
        "__iadd__(m * 0.1)",
    ),
    "index_add_(0, torch.tensor([0, 2]), m[:2])",
)
_SIZES = (
    *("math.ceil(n / 2)", "abs(n - 6) % n + 1", "round(n / 3)", "int(n * 0.1 * 7)", "max(n - 3, 1)", "min(n, 4)"),
    *("(n + 1) // 2", "math.floor(n**0.5)", "len(h[0]) - 1", "(2 if isinstance(n, int) else 1)", "(n % 3 + 1)"),
)
_WITH_SIZES = (
    "h = h + h[:, :{}].mean(1, keepdim=True)",
    "h = h * {} ** -0.5",
    "h = nn.functional.pad(h, (0, 0, {}, 0))[:, :n] + h",
    "h = h + torch.arange({}).float().mean() / n",
    "h = h.roll({}, 1)",
)
_OTHERS = (
    "h = h.tanh()",
    "h = h * self.factor",
    "h = h + kept",
    "kept = h",
    "kept = h.clone()",
    "h = Scaled.apply(h)",
    "h = Doubled.apply(h * 1)",
    "h = Injected.apply(h, h.square().mean())",
    "h = h * 1; h.requires_grad and h.register_hook(lambda g: g * 0.5)",
    "h = h * 1; h.requires_grad and h.register_hook(lambda g: g.clamp(-0.002, 0.002))",
    "h = checkpoint(lambda t: self.layers[0](t).sin(), h, use_reentrant=False)",
    "h = self.norm(h.mT).mT",
    "h = h + nn.functional.interpolate(h.mT, scale_factor=1.5).mT[:, :n]",
    "self.count += 1; h = h * (1 + 0.01 * self.count)",
    "t = torch.zeros_like(h); t[:, 1:] = h[:, :-1]; t[..., 0] += 1; h = h + t",
    "h = h * (2 if h.detach().sum() > 0 else 1)",
)


class Scaled(torch.autograd.Function):
    scale = 0.5

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * Scaled.scale


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.clone().mul_(4).div_(2)


class Injected(torch.autograd.Function):
    """Adds a loss in backward alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_full((), 0.1)


class Skeleton(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.norm, self.factor, self.plain = nn.BatchNorm1d(WIDTH), 1.0, torch.zeros(WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("table", torch.ones(2, WIDTH))
        self.register_buffer("count", torch.zeros(()))
        self.layers[1].register_buffer("twin", self.mean)


def write_forward(draw: random.Random) -> str:
    """The source of a `forward` for `Skeleton`, which returns a loss and an activation."""
    lines = ["n = h.shape[1]", "kept = h"]
    for layer in range(LAYERS):
        lines.append(f"h = self.layers[{layer}](h)")
        lines += ["features = h"] * (layer == 1)
        for _ in range(draw.randint(0, 2)):
            lines += draw.choice([_write_to_view, _write_to_buffer, _use_a_size, _other, _other])(draw)
    lines.append("return (h - 1).square().mean(), features")
    return "def forward(self, h):\n" + "".join(f"    {line}\n" for line in lines)


def model_class(forward: str) -> type[Skeleton]:
    scope = dict(
        math=math, torch=torch, nn=nn, checkpoint=checkpoint, Scaled=Scaled, Doubled=Doubled, Injected=Injected
    )
    exec(compile(forward, "generated.py", "exec"), scope)
    return type("Generated", (Skeleton,), {"forward": scope["forward"]})


def _write_to_view(draw: random.Random) -> list[str]:
    view = draw.choice(_WHOLE_VIEWS)
    for _ in range(draw.randint(0, 2)):
        view = draw.choice(_VIEWS).replace("{}", "{0}").format(view)
    writes = ".".join(draw.choices(_WRITES, k=draw.randint(1, 2)))
    return ["h = h * 1.5", "older = h[..., -1:]", f"v = {view}", f"v.{writes}", "h = h + older"]


def _write_to_buffer(draw: random.Random) -> list[str]:
    lines = ["m = h.detach().mean((0, 1))", f"{draw.choice(_BUFFERS)}.{draw.choice(_UPDATES)}"]
    lines.insert(draw.choice([0, 2]), f"h = h - {draw.choice(_BUFFERS)}")
    return lines


def _use_a_size(draw: random.Random) -> list[str]:
    return [draw.choice(_WITH_SIZES).format(draw.choice(_SIZES))]


def _other(draw: random.Random) -> list[str]:
    return [draw.choice(_OTHERS)]
