"""The trainers that a script makes."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import transformers
from torch import nn

from ..errors import UsageError
from ..runtime.model import find_forward
from ..strategy import StrategyLike, as_strategy
from .trainer import NEEDS_ONE_STRATEGY, ShardedTrainer

TrainerClass = TypeVar("TrainerClass", bound=type)


class Trainer(ShardedTrainer):
    """`transformers.Trainer`, with the same arguments and a `strategy`. `docs/huggingface.md` has the details.

    The model is compiled in place. Leave `strategy` out for a model that is compiled already. `example` is as in
    `autopar.compile`; a strategy that needs one takes the dataset's first batch by default.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        strategy: StrategyLike | None = None,
        example: Any = None,
        **options: Any,
    ) -> None:
        if (strategy is None) != bool(find_forward(model)):
            raise UsageError(NEEDS_ONE_STRATEGY)
        self._strategy, self._example = None if strategy is None else as_strategy(strategy), example
        super().__init__(model, args, *others, **options)
        self._compile_models()


def with_strategy(trainer: TrainerClass, strategy: StrategyLike, *, example: Any = None) -> TrainerClass:
    """Return a subclass of a trainer's class, such as TRL's `SFTTrainer`, that trains under this strategy.

    It takes the same arguments. The model is compiled when the constructor has finished with it, and so is a reference
    model. `example` is as in `Trainer`.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, transformers.Trainer)):
        raise UsageError(
            f"with_strategy takes a subclass of transformers.Trainer, as in with_strategy(SFTTrainer, strategy)(model, "
            f"...), and not {trainer!r:.100}."
        )
    if issubclass(trainer, ShardedTrainer):
        raise UsageError(f"{trainer.__name__} takes a strategy already. Pass the class that it was made from.")

    @functools.wraps(trainer.__init__)
    def construct(self: ShardedTrainer, *args: Any, **options: Any) -> None:
        super(made, self).__init__(*args, **options)
        self._compile_models()

    bases = (ShardedTrainer,) if trainer is transformers.Trainer else (trainer, ShardedTrainer)
    attributes = {"__init__": construct, "_strategy": as_strategy(strategy), "_example": example}
    made: Any = type(trainer.__name__, bases, attributes | {"__module__": __name__, "__doc__": trainer.__doc__})
    return made
