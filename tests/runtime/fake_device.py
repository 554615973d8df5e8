"""A stand-in for `torch.cuda` and NCCL on a CPU, under the real `DeviceStreams` and `Native`.

The compute stream runs at once; each other stream runs late, on a thread. Freed memory is filled with NaN. Timing
could still hide a fault, and the compute stream is never late, so every access is also checked against the order
that events promise: two streams may touch the same bytes only if both read, or one has waited for the other.
The host counts as one more stream. It runs every op on pinned memory but copies, and follows what it synchronises with.
"""

import contextlib
import threading
import time
import weakref
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import autopar
from autopar.distributed.transport import nccl
from autopar.runtime import comm_context
from autopar.runtime.streams import DeviceStreams

DELAY_SECONDS = 0.01
aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
_MAY_RETURN_THEIR_ARGUMENT = (aten.to_dense, aten.atleast_2d)  # seen whole inside a subclass's dispatch
_GROUPED = ("all_gather_grouped", "reduce_scatter_grouped", "all_reduce_grouped")
_READS_ON_HOST = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.timed = enable_timing

    def synchronize(self):
        self.reached.result()
        if threading.current_thread() is threading.main_thread():
            self.stream.device.host.clock |= self.clock

    def elapsed_time(self, end):
        assert self.timed and end.timed
        return 1000 * (end.reached.result() - self.reached.result())


class Stream:
    def __init__(self, device, name, priority=0):
        self.device, self.name, self.priority = device, name, priority
        self.clock = Counter()  # for each stream, how many of its ops this one's next op follows
        self.last_op = 0  # its own count at its latest op; the reuse of freed memory counts too, but is no op
        self.thread = None if name in ("compute", "the host") else ThreadPoolExecutor(1)

    def enqueue(self, work):
        if self.thread is None:
            result = work()
            return SimpleNamespace(result=lambda: result)
        due = time.monotonic() + (0 if self.device.holds_host else DELAY_SECONDS)

        def late():
            time.sleep(max(0, due - time.monotonic()))
            try:
                return work()
            except Exception as error:
                self.device.faults.append(f"{self.name} raised {error!r}")

        return self.thread.submit(late)

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.last_op = self, self.last_op
        event.clock, event.reached = self.clock.copy(), self.enqueue(time.monotonic)
        return event

    def wait_event(self, event):
        self.device.reclaim()
        if not self.device.skips(self, event):
            self.clock |= event.clock
            self.enqueue(event.reached.result)


@dataclass
class _Block:
    memory: torch.UntypedStorage | None = None  # if it was allocated here; it outlives the tensors that use it
    owner: Stream | None = None
    pinned: bool = False
    accesses: dict = field(default_factory=dict)


def _on(storage, tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class FakeDevice(TorchDispatchMode):
    Event = Event
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.compute = self.current = Stream(self, "compute")
        self.host = Stream(self, "the host")
        self.side_streams, self.faults, self.host_reads = [], [], []
        #: The collectives in the order of issue, with their groups' members.
        self.issued = []
        #: Says which waits to leave out.
        self.skips = lambda stream, event: False
        #: Whether the host stops until each op has run, as it may when CUDA loads a kernel or frees memory.
        self.holds_host = False
        self._seed = torch.empty(())
        self._blocks, self._freed, self._opened = {}, deque(), set()

    def Stream(self, device, priority):
        self.side_streams.append(Stream(self, f"stream {len(self.side_streams)}", priority))
        return self.side_streams[-1]

    def current_stream(self, device):
        return self.current

    def set_stream(self, stream):
        self.current = stream

    def synchronize(self):
        self.reclaim()
        for stream in self.side_streams:
            stream.record_event().synchronize()
            self.compute.clock |= stream.clock

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if not tracing and any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if func.namespace == "higher_order" and not tracing:  # dropout that is recorded or replayed
            self._access(func, (args, kwargs), ())
        if tracing or func.namespace != "aten" or func.is_view or func.overloadpacket in (aten._unsafe_view, aten.set_):
            return func(*args, **kwargs)
        if func.overloadpacket in _MAY_RETURN_THEIR_ARGUMENT:
            return func(*args, **kwargs)
        if func.overloadpacket in _ALLOCATIONS:
            return self._allocate(func(*args, **kwargs))
        if func.overloadpacket is aten.randint and not args[-1]:  # a seed, which is drawn on the host
            self._seed = func(*args, **kwargs)
            return self._seed
        if func.overloadpacket in _READS_ON_HOST and not args[0].is_set_to(self._seed):
            self.host_reads.append(str(func))
        given = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        writes = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if self.current is self.compute:
            self._access(func, (args, kwargs), writes, self._runner(func, args, kwargs))
            result = func(*args, **kwargs)
            return result if writes else tree_map_only(torch.Tensor, self._allocate, result)
        if writes:
            self._launch(func, func, args, kwargs, writes)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        result = self._allocate(func(*args, **kwargs).clone().fill_(float("nan") if _is_float(args) else 0))
        self._launch(func, lambda out, *a, **k: out.copy_(func(*a, **k)), (result, *args), kwargs, result)
        return result

    def pinned(self, shape, dtype):
        tensor = torch.empty(shape, dtype=dtype)
        self._block(tensor.untyped_storage()).pinned = True
        self._block(tensor.untyped_storage()).accesses.clear()
        return tensor

    def _runner(self, func, args, kwargs):
        """Who runs an op that the compute stream is given. The host waits for a copy, unless it is told not to."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.numel()]
        pinned = [self._block(tensor.untyped_storage()).pinned for tensor in tensors]
        if func is not aten.copy_.default or all(pinned) or not any(pinned):
            return self.host if any(pinned) else self.compute
        if not (args[2:] or [False])[0]:
            self.host.clock |= self.compute.clock + Counter([self.compute])
        return self.compute

    def _allocate(self, tensor):
        """The same memory under a second storage, whose end is seen while queued work can still reach the first."""
        if not tensor.is_cpu or not tensor.untyped_storage().nbytes():
            return tensor
        storage = torch.from_dlpack(_as_bytes(tensor.untyped_storage())).untyped_storage()
        block = self._block(storage)
        block.memory, block.owner = tensor.untyped_storage(), self.current
        tensor = _on(storage, tensor)
        self._access("the making of a tensor", (), tensor)  # even `empty`: its memory may have a user still queued
        return tensor

    def _block(self, storage):
        if (key := id(storage)) not in self._blocks:
            self._blocks[key] = _Block()
            weakref.finalize(storage, lambda: self._freed.append(self._blocks.pop(key)))
        return self._blocks[key]

    def reclaim(self):
        """As in CUDA's allocator, freed memory goes to the next op of the stream that allocated it."""
        with _disable_current_modes():
            while self._freed:
                if (block := self._freed.popleft()).owner and not block.pinned:  # its allocator waits for copies
                    block.owner.clock[block.owner] += 1
                    self._check("the reuse of freed memory", block.owner, block, 0, block.memory.nbytes(), True)
                    block.owner.enqueue(lambda memory=block.memory: _as_bytes(memory).fill_(255))

    def _access(self, what, reads, writes, stream=None):
        if self._freed:
            self.reclaim()
        stream = stream or self.current
        stream.clock[stream] += 1
        stream.clock[self.host], stream.last_op = self.host.clock[self.host], stream.clock[stream]
        for writing, tree in ((False, reads), (True, writes)):
            for tensor in tree_leaves(tree):
                if isinstance(tensor, torch.Tensor) and tensor.numel():
                    first = tensor.storage_offset()
                    end = first + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
                    block = self._block(tensor.untyped_storage())
                    if block.pinned or stream is not self.host:  # it may be host memory that is not pinned
                        self._check(what, stream, block, first * tensor.itemsize, end * tensor.itemsize, writing)

    def _check(self, what, stream, block, first, end, writing):
        for (other, start, stop, wrote), (tick, earlier) in block.accesses.items():
            if (writing or wrote) and start < end and first < stop and tick > stream.clock[other]:
                self.faults.append(f"{what} on {stream.name} does not wait for {earlier} on {other.name}")
        block.accesses[stream, first, end, writing] = stream.clock[stream], what

    def _launch(self, what, function, args, kwargs, writes):
        """Like a kernel, queued work holds addresses, and keeps no tensor alive."""

        def address(tensor):
            block = self._block(tensor.untyped_storage())
            return _on(tensor.untyped_storage() if block.memory is None else block.memory, tensor)

        with _disable_current_modes():
            self._access(what, (args, kwargs), writes)
            args, kwargs = tree_map_only(torch.Tensor, address, (args, kwargs))
            queued = self.current.enqueue(lambda: function(*args, **kwargs))
            if self.holds_host:
                queued.result()

    def collective(self, function):
        """As under NCCL, the call returns at once, and its stream is held until the peers have taken part."""

        def call(buffer, *args):
            self._opened.add(args[-1])
            self.issued.append((function.__name__, args[-1].group_name, dist.get_process_group_ranks(args[-1])))
            only_sends = function.__name__ == "broadcast" and args[0] == dist.get_rank()
            self._launch(function.__name__, function, (buffer, *args), {}, () if only_sends else buffer)

        return call

    def batch_isend_irecv(self, operations):
        if operations[0].group not in self._opened:
            self.faults.append("an exchange is the first call on its group")
        calls = [(operation.op, operation.peer, operation.group) for operation in operations]

        def exchange(*tensors):
            for work in [post(tensor, peer, group) for tensor, (post, peer, group) in zip(tensors, calls)]:
                work.wait()

        received = [operation.tensor for operation in operations if operation.op is dist.irecv]
        self._launch("an exchange", exchange, [operation.tensor for operation in operations], {}, received)
        return []


def _is_float(args):
    return next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)).is_floating_point()


@contextlib.contextmanager
def native_transport(api):
    """Models compiled in here use the transport and the streams that a GPU would."""
    cpu = torch.device("cpu")
    with (
        patch.object(comm_context, "GlooTransport", lambda members, name: nccl.NcclTransport(cpu, 60, members, name)),
        patch.object(comm_context, "HostStreams", lambda control: DeviceStreams(cpu, control, api)),
    ):
        yield


@contextlib.contextmanager
def fake_device():
    device = FakeDevice()
    queued = {name: device.collective(getattr(dist, name)) for name in ("broadcast", "reduce", "all_reduce")}
    backend = SimpleNamespace(**vars(dist) | queued | {"batch_isend_irecv": device.batch_isend_irecv})
    grouped = {name: device.collective(getattr(nccl, name)) for name in _GROUPED}
    with (
        native_transport(device),
        patch.object(comm_context.CommContext, "pinned", lambda _, shape, dtype: device.pinned(shape, dtype)),
        patch.object(autopar.api, "refuse_offload", lambda *_: None),
        patch.multiple(nccl, dist=backend, **grouped),
        device,
    ):
        yield device
        device.synchronize()
    assert not device.faults, device.faults[:5]
