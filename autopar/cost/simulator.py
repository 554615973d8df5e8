"""The one simulator: resources run their tasks in the order given, each as soon as its needs are done."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import Error

__all__ = ["DeadlockError", "Task", "Timeline", "simulate"]


class Task(NamedTuple):  # a tuple, since a plan has hundreds of thousands
    """Work that occupies `resource` for `seconds`. With no resource it is a pure delay, which queues behind nothing."""

    key: Hashable
    resource: Hashable | None
    seconds: float
    needs: Sequence[Hashable] = ()


@dataclass(frozen=True)
class Timeline:
    """The result of a simulation. `start` and `end` are by task key, `busy` by resource."""

    start: dict[Hashable, float]
    end: dict[Hashable, float]
    makespan: float
    busy: dict[Hashable, float]


class DeadlockError(Error):
    """Tasks wait for each other in a cycle. Each task of `cycle` waits for the next, and the last for the first."""

    def __init__(self, cycle: Sequence[Hashable]) -> None:
        super().__init__(cycle)
        self.cycle = tuple(cycle)

    def __str__(self) -> str:
        return "deadlock: " + " waits for ".join(map(str, (*self.cycle, self.cycle[0])))


def simulate(tasks: Iterable[Task]) -> Timeline:
    """Time the tasks, in time linear in tasks and needs. A task may need one that is listed later."""
    listed = list(tasks)
    index = {task.key: i for i, task in enumerate(listed)}
    if len(index) < len(listed):
        twice = next(task.key for i, task in enumerate(listed) if index[task.key] != i)
        raise ValueError(f"two tasks have the key {twice!r}")

    # All waits share one flat list, since a list for each task would keep the garbage collector busy.
    waits: list[int] = []
    bounds = [0]
    last: dict[Hashable, int] = {}
    busy: dict[Hashable, float] = {}
    for i, (key, resource, seconds, needs) in enumerate(listed):
        if not seconds >= 0:
            raise ValueError(f"task {key!r} takes {seconds} seconds")
        try:
            waits.extend(map(index.__getitem__, needs))
        except KeyError as error:
            raise ValueError(f"task {key!r} needs {error.args[0]!r}, which is not a task") from None
        if resource is not None:
            if resource in last:
                waits.append(last[resource])
            last[resource] = i
            busy[resource] = busy.get(resource, 0) + seconds
        bounds.append(len(waits))

    # Depth first: `path` holds tasks that each wait for the next, and `cursor` how far each has read its waits.
    start: list[float] = [0] * len(listed)
    end: list[float] = [-1] * len(listed)
    cursor, entered = bounds[:-1], bytearray(len(listed))
    for root in range(len(listed)):
        path = [] if entered[root] else [root]
        while path:
            i = path[-1]
            entered[i] = True
            for k in range(cursor[i], bounds[i + 1]):
                other = waits[k]
                if end[other] < 0:
                    if entered[other]:
                        raise DeadlockError([listed[j].key for j in path[path.index(other) :]])
                    cursor[i] = k
                    path.append(other)
                    break
                if end[other] > start[i]:
                    start[i] = end[other]
            else:
                end[i] = start[i] + listed[i].seconds
                path.pop()
    return Timeline(dict(zip(index, start)), dict(zip(index, end)), max(end, default=0), busy)
