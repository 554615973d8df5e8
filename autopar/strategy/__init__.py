"""What the user asks of the compiler."""

from .files import StrategyLike, as_strategy
from .options import Strategy

__all__ = ["Strategy", "StrategyLike", "as_strategy"]
