"""The compiler's passes, their registry and the manager that runs them. Private, but for `register_pass`."""

# Importing a pass's module registers it.
from .experts import delivering, finding  # noqa: F401
from .experts import hiding as _hide_deliveries  # noqa: F401
from .graph import cast, chunks, outputs, recompute, split  # noqa: F401
from .layers import batches, hiding, pieces  # noqa: F401
from .layers import split as _split  # noqa: F401
from .lowering import fuse, in_place, specialize  # noqa: F401
from .manager import Instrument, hold_to_placement, run_passes
from .offload import activations, parameters  # noqa: F401
from .registry import Pass, pass_order, register_pass
from .scheduling import memory, overlap  # noqa: F401
from .sequence import exchange, tiling  # noqa: F401
from .sequence import split as _split_sequence  # noqa: F401
from .sharding import buckets, collectives, hierarchy, reshard, zero  # noqa: F401
from .stages import cut, order, regions  # noqa: F401

__all__ = ["Instrument", "Pass", "hold_to_placement", "pass_order", "register_pass", "run_passes"]
