"""`model.join()`: ranks that have run out of batches keep their parts in step with the others'."""

from .block import Join

__all__ = ["Join"]
