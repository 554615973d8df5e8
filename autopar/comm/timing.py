"""Wrap one of torch's communication functions so that the log can time it, without making it wait."""

import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..distributed.log import LogKey, logger


class Handle(dist.Work):
    """Stands for several of torch's handles, and calls `done` when a wait finds them all complete."""

    def __init__(self, works: Sequence[Any], done: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._works, self._done = works, done

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        completed = [work.wait(*args, **kwargs) for work in self._works]
        self._done()
        return all(completed)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def source_rank(self) -> int:
        return self._works[0].source_rank()


class _Stopwatch:
    """A timer that starts when made. Calling it gives the seconds until the first `stop`, or else until now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._now()
        self._end: Any = None

    def stop(self, _: object = None) -> None:
        if self._end is None:
            self._end = self._now()

    def __call__(self) -> float:
        end = self._now() if self._end is None else self._end
        if self._device.type != "cuda":
            return end - self._start
        end.synchronize()
        return self._start.elapsed_time(end) / 1e3

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def follow(self, work: Any) -> Any:
        """Stop when `work` completes, and return the handle to give to the caller."""
        try:
            future = work.get_future() if isinstance(work, dist.Work) else work
        except RuntimeError:  # gloo's point-to-point work has no future, and completes only in a wait
            return Handle([work], self.stop)
        future.add_done_callback(self.stop)
        return work


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _pair(group: Any, peer: int | None, group_peer: int | None) -> tuple[int, ...] | None:
    if peer is None and group_peer is not None:
        peer = dist.get_global_rank(group, group_peer)
    return None if peer is None else tuple(sorted((dist.get_rank(), peer)))


def _label(name: str, log_name: str | None) -> str:
    return (log_name or name) + (f" in {sys._getframe(2).f_code.co_name}" if logger.debug else "")


def _wanted(prof: bool, *names: str | None) -> bool:
    return logger.enabled and (prof or any(logger.wants(name) for name in names if name))


def timed(
    name: str,
    operation: str,
    buffer: str | None = None,
    *,
    function: Callable[..., Any] | None = None,
    aliases: Mapping[str, str] = {},
) -> Callable[..., Any]:
    """Return torch's function `name` (or `function`), with `prof` and `log_name` as further keywords.

    `buffer` is the argument whose size is recorded. `aliases` maps DeepSpeed's keywords to torch's.
    """
    target = function or getattr(dist, name)
    signature = inspect.signature(target)

    @functools.wraps(target)
    def call(*args: Any, prof: bool = False, log_name: str | None = None, debug: object = None, **kwargs: Any) -> Any:
        for theirs, ours in aliases.items():
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        if not _wanted(prof, name, operation, log_name):
            return target(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        group = given.get("group") or dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):  # not a member: torch warns and does nothing
            return target(*args, **kwargs)
        tensors = list(_tensors(given[buffer])) if buffer else []
        stopwatch = _Stopwatch(tensors[0].device if tensors else torch.device("cpu"))
        result = target(*args, **kwargs)
        if hasattr(result, "wait"):
            result = stopwatch.follow(result)
        else:
            stopwatch.stop()
        ranks, nbytes = None, sum(tensor.nbytes for tensor in tensors)
        if operation in ("send", "recv"):
            end = "dst" if operation == "send" else "src"
            ranks = _pair(group, result if name == "recv" else given.get(end), given.get(f"group_{end}"))
        elif operation in ("gather", "scatter"):
            nbytes *= group.size()  # only the root holds the whole buffer
        key = LogKey(_label(name, log_name), operation, nbytes, ranks or tuple(dist.get_process_group_ranks(group)))
        finished = not hasattr(result, "wait") and not (tensors and tensors[0].is_cuda)
        logger.add(key, stopwatch() if finished else stopwatch)
        return result

    call.__name__ = call.__qualname__ = name
    return call


def batch_isend_irecv(p2p_op_list: list[dist.P2POp], *, prof: bool = False, log_name: str | None = None) -> list[Any]:
    """Start several sends and receives at once, and return their handles, as torch does."""
    if not p2p_op_list or not _wanted(prof, "batch_isend_irecv", log_name):
        return dist.batch_isend_irecv(p2p_op_list)
    stopwatches = [_Stopwatch(op.tensor.device) for op in p2p_op_list]
    works = dist.batch_isend_irecv(p2p_op_list)
    for index, (op, stopwatch) in enumerate(zip(p2p_op_list, stopwatches)):
        if works:
            slot = min(index, len(works) - 1)  # NCCL gives one handle for the whole batch
            works[slot] = stopwatch.follow(works[slot])
        operation = "send" if op.op is dist.isend else "recv"
        name = f"{_label('batch_isend_irecv', log_name)} ({operation})"
        logger.add(LogKey(name, operation, op.tensor.nbytes, tuple(sorted((dist.get_rank(), op.peer)))), stopwatch)
    return works
