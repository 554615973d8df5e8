"""The threads on which a CPU's collectives run."""

import threading
import weakref

from autopar.distributed.control.plane import ControlPlane
from autopar.runtime.streams import HostStreams


def test_a_job_is_done_only_once_its_messages_are_released():
    arrived, announced, messages, held = threading.Event(), threading.Event(), weakref.WeakSet(), []

    class Message:
        def __init__(self):
            messages.add(self)

        def wait(self):
            assert arrived.wait(30)

    def job():
        yield [Message()]
        yield [Message()]

    streams = HostStreams(ControlPlane(30))
    done = streams.launch("gather", job())
    done.add_done_callback(lambda _: (held.append(len(messages)), announced.set()))  # runs on the stream's thread
    assert len(messages) == 1
    arrived.set()
    streams.wait(done, "a gather")
    assert announced.wait(30)
    assert held == [0]
