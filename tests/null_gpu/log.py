"""A rank's view of its null GPU's log."""

import contextlib
import ctypes
import json
import threading

#: This process's events so far, as dicts with a `kind`.
_events = []


def events():
    take = ctypes.CDLL(None).null_gpu_take_log
    take.restype = ctypes.c_char_p
    _events.extend(map(json.loads, take().splitlines()))
    return list(_events)


def of_kind(kind, log):
    return [event for event in log if event["kind"] == kind]


@contextlib.contextmanager
def recording():
    """Give a list that holds the block's events once it has ended."""
    first, during = len(events()), []
    yield during
    during += events()[first:]


@contextlib.contextmanager
def without_host_syncs(label=""):
    """Fail if a thread waits for the device in the block. autopar's reader may: nothing waits for it in turn."""
    with recording() as log:
        yield log
    readers = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("autopar-read")}
    syncs = [sync["call"] for sync in of_kind("sync", log) if sync["thread"] not in readers]
    assert not syncs, f"{label}: the host waits for the device: {syncs}"
