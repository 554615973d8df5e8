"""The real protocol on a simulated network: its results in any order of delivery, and its cost at 1,024 ranks."""

import functools
import json
import operator
import random
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopar.distributed.control import protocol
from autopar.distributed.control.protocol import GOSSIP_SECONDS, Exchange, Protocol, neighbours
from autopar.distributed.control.verdict import Cause


class Network:
    """Delivers each link's messages in order, and counts what each rank sends and receives."""

    def __init__(self, size, seed=None):
        self.links, self.due = defaultdict(deque), []
        self.messages, self.bytes, self.frozen = Counter(), Counter(), set()
        self.random = None if seed is None else random.Random(seed)
        self.ranks = [Protocol(rank, size, functools.partial(self.send, rank), str) for rank in range(size)]
        self.call(lambda rank: Exchange("start", "{}"))
        self.messages.clear()
        self.bytes.clear()

    def send(self, source, target, message):
        self.links[source, target].append(message)
        self.due.append((source, target))
        for rank in source, target:
            self.messages[rank] += 1
            self.bytes[rank] += len(message)

    def live(self):
        return [side for side in self.ranks if side.rank not in self.frozen]

    def deliver(self):
        while self.due:
            link = self.due.pop(self.random.randrange(len(self.due)) if self.random else -1)
            message = self.links[link].popleft()
            if link[1] not in self.frozen:
                self.ranks[link[1]].receive(message)

    def start(self, make):
        calls = [make(side.rank) for side in self.live()]
        for side, call in zip(self.live(), calls):
            side.start(call)
        return calls

    def call(self, make):
        calls = self.start(make)
        self.deliver()
        return calls

    def verdicts(self):
        for tick in range(int(10 / GOSSIP_SECONDS)):
            for side in self.live():
                side.tick(tick * GOSSIP_SECONDS)
            self.deliver()
            if all(side.verdict for side in self.live()):
                break
        return {side.verdict for side in self.live()}


@given(st.lists(st.integers(0, 2**200), min_size=2, max_size=13), st.integers())
def test_overlapping_calls_give_the_or_and_the_gather(flags, seed):
    size, network = len(flags), Network(len(flags), seed)
    agreed = network.start(lambda rank: Exchange("forward", "{}", flags[rank]))
    shared = network.call(lambda rank: Exchange("shapes", "{}", parts=[b"%d" % rank]))
    assert {(call.done, call.flags) for call in agreed} == {(True, functools.reduce(operator.or_, flags))}
    for rank, call in enumerate(shared):
        assert call.done and call.parts == [b"%d" % ((rank - back) % size) for back in range(size)]


@given(st.integers(2, 13), st.sets(st.tuples(st.integers(0, 12), st.integers(0, 12))), st.integers())
def test_each_letter_reaches_its_reader_alone(size, pairs, seed):
    pairs = {(writer % size, reader % size) for writer, reader in pairs}

    def letters(rank, end):
        return {(pair[1] - pair[0]) % size: b"from %d to %d" % pair for pair in pairs if pair[end] == rank}

    calls = Network(size, seed).call(lambda rank: Exchange("forward", "{}", 1 << rank, letters=letters(rank, 0)))
    assert [(call.flags, call.letters) for call in calls] == [(2**size - 1, letters(rank, 1)) for rank in range(size)]


@pytest.mark.parametrize("size", [60, 1020])
def test_a_message_carries_the_calls_of_at_most_two_pipelines_however_large_the_world(size, depth=4):
    shard, network = size // depth, Network(size)
    ahead = [[(peer - rank) % size for peer in range(rank % shard, size, shard)] for rank in range(size)]
    network.call(lambda rank: Exchange("forward", "{}", letters=dict.fromkeys(ahead[rank], bytes(1000))))
    assert set(network.messages.values()) == {2 * len(protocol.distances(size))}
    assert max(network.bytes[rank] / network.messages[rank] for rank in range(size)) < 2 * depth * 1000


@given(st.integers(3, 13), st.integers(0), st.integers())
def test_no_rank_completes_a_call_on_which_one_differs(size, odd, seed):
    odd, network = odd % size, Network(size, seed)
    calls = network.call(lambda rank: Exchange("forward", json.dumps({"mode": "eval" if rank == odd else "train"})))
    assert not any(call.done for call in calls)
    (verdict,) = network.verdicts()
    assert verdict.startswith(f"rank {odd} disagreed") and f"mode is 'eval' on rank {odd}, but 'train'" in verdict


def agree(network, odd):
    assert all(call.done for call in network.call(lambda rank: Exchange("forward", "{}", 5)))


def share(network, odd):
    assert all(call.done for call in network.call(lambda rank: Exchange("shapes", "{}", parts=[b"[8, 512]"])))


def mismatch(network, odd):
    network.call(lambda rank: Exchange("save" if rank == odd else "forward", "{}"))
    (verdict,) = network.verdicts()
    assert f"save on rank {odd}, but forward" in verdict


def death(network, odd):
    network.frozen.add(odd)
    for rank in neighbours(odd, len(network.ranks)):
        network.ranks[rank].lose(odd)
    (verdict,) = network.verdicts()
    assert verdict.startswith(f"rank {odd} died")


def silence(network, odd):
    network.frozen.add(odd)
    network.call(lambda rank: Exchange("forward", "{}"))
    for side in network.live():
        side.report(Cause.TIMEOUT)
    (verdict,) = network.verdicts()
    assert verdict.startswith(f"rank {odd} fell silent")


@pytest.mark.slow
@pytest.mark.parametrize("event", [agree, share, mismatch, death, silence])
def test_work_on_the_busiest_rank_grows_at_most_about_linearly(event, monkeypatch):
    # Each rank words its verdict in linear time. Here one process plays them all, so equal ones are worded once.
    word = functools.cache(lambda reports, size, real=protocol.verdict: real(dict(reports), size))
    monkeypatch.setattr(protocol, "verdict", lambda reports, size: word(frozenset(reports.items()), size))
    costs = []
    for size in 64, 1024:
        network = Network(size)
        event(network, odd=size // 3)
        costs.append((max(network.messages.values()), max(network.bytes.values())))
    (small_messages, small_bytes), (messages, nbytes) = costs
    assert messages <= 4 * small_messages  # 16 times the ranks: linear growth would be 16, quadratic 256
    assert nbytes <= 16 * small_bytes
    if event in (agree, share):
        assert messages == 2 * 10
