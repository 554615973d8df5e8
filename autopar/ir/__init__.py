"""The intermediate representation, and the operations with which passes rewrite it. See `docs/passes.md`."""

from . import ops
from .arrange import arrange
from .aten import add_node
from .ops import Collective, Kind, Purpose, Step, collective_of, value_of
from .placement import Axis, Mesh, Owned, Partial, Placements, Replicate, Shard
from .plan import Parameter, Plan, Program
from .region import Region
from .rewrite import apply_to, calls, change_collective, gathers, gradients, merge, reductions
from .values import Role, Value
from .verify import verify

__all__ = [
    "Axis",
    "Collective",
    "Kind",
    "Mesh",
    "Owned",
    "Parameter",
    "Partial",
    "Placements",
    "Plan",
    "Program",
    "Purpose",
    "Region",
    "Replicate",
    "Role",
    "Shard",
    "Step",
    "Value",
    "add_node",
    "apply_to",
    "arrange",
    "calls",
    "change_collective",
    "collective_of",
    "gathers",
    "gradients",
    "merge",
    "ops",
    "reductions",
    "value_of",
    "verify",
]
