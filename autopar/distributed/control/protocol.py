"""How ranks agree and report faults, as a state machine with no socket, thread or clock of its own.

Each rank is linked to those at distances 1, 2, 4, ... around a ring. A call takes one round for each distance: send
ahead, receive from behind. A rank passes a call on only if it made the same one, so no rank completes a call on which
any two differ. Faults travel as gossip over the same links, which stay connected when a rank dies or stops.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from .verdict import Cause, RankStatus, verdict

GOSSIP_SECONDS = 0.02  # news is batched, so that a thousand equal reports travel as one
PATIENCE_SECONDS = 1.0  # a rank may still reach the disputed call, and so show which side is the odd one
INQUIRY_SECONDS = 3.0  # a rank that has not answered by then is silent
_GOSSIP = 255  # any other first byte is a round's number
_DIGEST_BYTES = 12


def distances(size: int) -> list[int]:
    return [1 << step for step in range((size - 1).bit_length())]


def neighbours(rank: int, size: int) -> set[int]:
    return {(rank + sign * distance) % size for distance in distances(size) for sign in (1, -1)}


@dataclass(slots=True)
class Exchange:
    """One exchange: an OR of `flags` or, if there are `parts`, a gather of them (mine, then the ranks behind me).

    `letters` travel with the flags, by how far ahead their readers are. A letter moves in the rounds whose distances
    add up to its own, so in the end these are the letters from as far behind.
    """

    doing: str
    facts: str
    flags: int = 0
    parts: list[bytes] | None = None
    letters: dict[int, bytes] = field(default_factory=dict)
    digest: bytes = b""
    round: int = 0
    done: bool = False


class Protocol:
    """One rank's side of the protocol. The caller serialises access, and calls `tick` regularly while `busy`."""

    def __init__(self, rank: int, size: int, send: Callable[[int, bytes], None], locate: Callable[[], str]) -> None:
        self.rank, self.size, self._send, self._locate = rank, size, send, locate
        self.calls = -1  # the number of the last call; call 0 only sees that all are linked
        self.unfinished: deque[Exchange] = deque()
        self.waiting: list[str] = []
        self.alarmed = False
        self.verdict: str | None = None
        self._last = ""
        self._distances, self._neighbours = distances(size), neighbours(rank, size)
        self._inbox: list[deque[bytes]] = [deque() for _ in self._distances]
        self._reports: dict[RankStatus, int] = {}  # each with a bit for every rank that made it
        self._news: dict[RankStatus, int] = {}
        self._heard = 0
        self._call_limit = float("inf")  # the fewest calls with which a rank has left
        self._disputed = -1
        self._alarmed_at: float | None = None
        self._spoken = False

    @property
    def busy(self) -> bool:
        return bool(self._news) or (self.alarmed and self.verdict is None)

    def start(self, call: Exchange) -> None:
        text = f"{call.parts is None} {call.doing} {call.facts}"
        call.digest = hashlib.sha256(text.encode()).digest()[:_DIGEST_BYTES]
        self.calls += 1
        self._last = call.doing
        self.unfinished.append(call)
        if self.calls > self._call_limit:
            self.report(Cause.UNEVEN)
        elif len(self.unfinished) == 1:
            self._pass_on(call)
            self._advance()

    def receive(self, message: bytes) -> None:
        if message[0] == _GOSSIP:
            for fields, shift, mask in json.loads(message[1:]):
                self._learn(RankStatus(Cause(fields[0]), *fields[1:]), int(mask, 16) << shift)
        else:
            self._inbox[message[0]].append(message)
            self._advance()

    def report(self, cause: Cause, detail: str = "") -> None:
        """Tell everyone what this rank is doing. Only the first fault counts: later ones are its consequences."""
        if self._spoken:
            return
        self._spoken = cause is not Cause.LEFT
        mine = RankStatus(cause, self.calls, self._last, self.waiting[-1] if self.waiting else "", detail)
        if self.unfinished and cause is not Cause.LEFT:
            call = self.unfinished[0]
            facts = call.facts if self._disputed >= 0 or cause is Cause.MISMATCH else ""
            mine = replace(mine, calls=self.calls - len(self.unfinished) + 1, doing=call.doing, facts=facts)
        if cause is Cause.WITNESS and not self.waiting:
            mine = replace(mine, detail=self._locate())
        self._learn(mine, 1 << self.rank)

    def lose(self, peer: int, cause: Cause = Cause.DIED, detail: str = "") -> None:
        """Note that a link is gone, which is a fault unless the peer said why."""
        self._neighbours.discard(peer)
        if not self._heard >> peer & 1:
            self._learn(RankStatus(cause, detail=detail), 1 << peer)

    def tick(self, now: float) -> None:
        if self.alarmed and self.verdict is None:
            if self._alarmed_at is None:
                self._alarmed_at = now
            elapsed = now - self._alarmed_at
            if self.calls >= self._disputed or elapsed >= PATIENCE_SECONDS:
                self.report(Cause.WITNESS)
            if self._heard.bit_count() == self.size or elapsed >= INQUIRY_SECONDS:
                self.verdict = verdict(self._reports, self.size)
        if self._news:
            entries = []
            for report, mask in self._news.items():
                shift = (mask & -mask).bit_length() - 1  # keeps a lone rank's entry short, whatever its number
                entries.append((list(vars(report).values()), shift, f"{mask >> shift:x}"))
            self._news.clear()
            message = bytes([_GOSSIP]) + json.dumps(entries).encode()
            for peer in self._neighbours:
                self._send(peer, message)

    def _learn(self, report: RankStatus, mask: int) -> None:
        known = self._reports.get(report, 0)
        if not (new := mask & ~known):
            return
        self._reports[report] = known | new
        self._news[report] = self._news.get(report, 0) | new
        self._heard |= new
        if report.cause is Cause.LEFT:
            self._call_limit = min(self._call_limit, report.calls)
            if self.calls > self._call_limit:
                self.report(Cause.UNEVEN)
        else:
            self.alarmed = True
            if report.cause is Cause.MISMATCH:
                self._disputed = report.calls

    def _pass_on(self, call: Exchange) -> None:
        distance = self._distances[call.round]
        if call.parts is None:
            letters = [b"%x %b" % (far, call.letters.pop(far)) for far in list(call.letters) if far & distance]
            body = b"\n".join([b"%x" % call.flags, *letters])
        else:
            body = b"\n".join(call.parts[: self.size - distance])
        self._send((self.rank + distance) % self.size, bytes([call.round]) + call.digest + body)

    def _advance(self) -> None:
        while self.unfinished and (inbox := self._inbox[(call := self.unfinished[0]).round]):
            if not inbox[0].startswith(call.digest, 1):
                self.report(Cause.MISMATCH)
                return
            body = inbox.popleft()[1 + _DIGEST_BYTES :]
            if call.parts is None:
                flags, *letters = body.split(b"\n")
                call.flags |= int(flags, 16)
                for far, _, text in (letter.partition(b" ") for letter in letters):
                    call.letters[int(far, 16)] = text
            else:
                call.parts += body.split(b"\n")
            call.round += 1
            if call.round == len(self._distances):
                call.done = True
                self.unfinished.popleft()
            if self.unfinished:
                self._pass_on(self.unfinished[0])
