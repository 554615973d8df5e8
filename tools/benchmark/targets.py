"""Judging a contest: whether its figures can be trusted, how near the limit they are, and which targets they meet."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from .results import Contest, Result, Setting

# For each of our stages: the stages of the peers it races, and the speed-up wanted on each link.
SPEED_TARGETS = (
    (0, (0,), {"1gbit": 1.1, "loopback": 1.0}),
    (2, (0,), {"1gbit": 1.15, "loopback": 1.0}),
    (2, (1, 2), {"1gbit": 1.7, "loopback": 1.1}),
    (3, (3,), {"1gbit": 2.0, "loopback": 1.3}),
)
MEMORY_TARGETS = {"1gbit": 0.7, "loopback": 0.6}
#: Where the logits fill memory: against plain FSDP2 with the logits returned and without, and against a chunked loss.
LOGITS_TARGET, NO_LOGITS_TARGET, CHUNKED_TARGET = 0.6, 0.33, 1.0
INDUCTOR_TARGETS = {"loopback": 1.08}
BEST_PIPELINE_TARGET = 1.15
#: Tensor parallelism: a shared batch against the fastest such peer, and either kind of batch against DDP.
TENSOR_TARGETS = {"1gbit": 1.3, "loopback": 1.05}
TENSOR_MEMORY_TARGET = 0.9
TENSOR_DDP_TARGETS = {"1gbit": 1.2}
#: Context parallelism at 1 Gbit/s: speed against Ulysses and against one rank, and activations against that one's.
ULYSSES_TARGET, ONE_RANK_TARGET, ACTIVATIONS_TARGET = 1.1, 1.85, 0.55
#: Expert parallelism at 1 Gbit/s: speed against the fastest peer. It may take no more memory than any sharded one.
EXPERT_TARGET = 1.2
#: The automatic strategy at 1 Gbit/s, against a step without communication.
AUTO_TARGET = 0.88
BUBBLE_POINTS = 5
FIRST_STEP_SECONDS = 10

_step = attrgetter("step_seconds")


@dataclass(frozen=True)
class Verdict:
    contender: str
    measure: str
    against: str
    value: float
    target: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.at_most else self.value >= self.target


def least_bytes(setting: Setting, result: Result, zero: int) -> float:
    """What a rank must send in a step at this stage, if at stage 3 it keeps no gathered weight."""
    workload, ranks = setting.workload, setting.world_size
    itemsize = 4 if workload.compute_dtype is None else 2
    if not result.contender.communicates:
        return 0
    hidden_bytes = workload.rows * workload.length * workload.width * itemsize
    if result.contender.pipelined:  # every token crosses one boundary, each way
        return ranks * hidden_bytes
    if result.contender.expert_parallel:  # the dense weights, of which the embedding and the head are most
        return 2 * (ranks - 1) / ranks * 2 * workload.config["vocab_size"] * workload.width * itemsize
    group = result.contender.options.get("tensor", ranks) if result.contender.tensor_parallel else 1
    group = ranks if group == "auto" else group
    # A split layer all-reduces its group's hidden states twice in forward and twice in backward.
    activations = 4 * workload.layers * 2 * (group - 1) * hidden_bytes
    replicas, weight_bytes = ranks // group, result.parameters * itemsize / group
    return activations + (3 if zero == 3 else 2) * (replicas - 1) / replicas * weight_bytes


def share_of_limit(contest: Contest, result: Result) -> float | None:
    """The limit is the larger of the step without communication and the least bytes over the link's rate."""
    alone = [
        other.step_seconds
        for other in contest.results
        if other.contender.kind == "alone" and other.contender.compiled == result.contender.compiled
    ]
    if not alone:
        return None
    rate = contest.setting.link.bytes_per_second or math.inf
    # Keeping some gathered weights for backward sends less than the stage's count, and lowers the limit with it.
    sent = min(least_bytes(contest.setting, result, result.contender.zero), result.bytes_sent)
    return max(alone[0], sent / rate) / result.step_seconds


def problems(contest: Contest) -> Iterator[str]:
    """Reasons not to trust the contest."""
    yield from contest.failures
    setting = contest.setting
    together = [result for result in contest.results if result.contender.kind != "alone"]
    oracle = min(together, key=lambda result: result.contender.kind == "autopar", default=None)
    for result in contest.results if oracle else ():
        name = result.contender.name
        # Ranks that do not communicate part ways at their first update.
        losses = result.losses[:1] if result.contender.kind == "alone" else result.losses
        for step, (loss, expected) in enumerate(zip(losses, oracle.losses)):
            if not math.isclose(loss, expected, rel_tol=setting.workload.loss_tolerance):
                yield f"{name}: loss {loss:.6f} at step {step}, but {oracle.contender.name} has {expected:.6f}."
                break
        # Under half of what it needs without ZeRO cannot be explained by narrower gradients.
        if setting.device == "cpu" and result.bytes_sent < least_bytes(setting, result, zero=0) / 2:
            yield f"{name}: only {result.bytes_sent:.0f} bytes a step crossed the link, so it went round it."


def verdicts(contest: Contest) -> Iterator[Verdict]:
    """Each target whose contenders took part. Eager races eager, and compiled races compiled."""
    ours = [result for result in contest.results if result.contender.kind == "autopar"]
    peers = [result for result in contest.results if result.contender.kind not in ("autopar", "alone")]
    for result in ours:
        rivals = [peer for peer in peers if _class(peer) == _class(result)]
        if result.contender.options.get("auto"):
            yield from _automatic(contest, result)
        elif contest.setting.workload.name == "mixtral":
            yield from _expert(contest.setting, result, rivals)
        elif result.contender.context_parallel:
            yield from _context(contest.setting, result, peers)
        elif result.contender.tensor_parallel:
            yield from _tensor(contest.setting, result, rivals, peers)
        elif result.contender.pipelined:
            yield from _pipeline(result, rivals, [other for other in ours if _class(other) == _class(result)])
        elif contest.setting.workload.name == "vocabulary":
            yield from _chunked(result, rivals)
        else:
            yield from _sharded(contest.setting, result, rivals, ours)


def _class(result: Result) -> tuple[bool, bool, bool]:
    return result.contender.compiled, result.contender.pipelined, result.contender.tensor_parallel


def _speed(result: Result, rivals: list[Result], target: float | None, measure: str = "speed") -> Iterator[Verdict]:
    if rivals and target is not None:
        best = min(rivals, key=_step)
        yield Verdict(result.contender.name, measure, best.contender.name, _step(best) / _step(result), target)


def _sharded(setting: Setting, result: Result, rivals: list[Result], ours: list[Result]) -> Iterator[Verdict]:
    contender, link, on_gpu = result.contender, setting.link.name, setting.device != "cpu"
    for zero, stages, targets in SPEED_TARGETS:
        if zero == contender.zero:
            matched = [rival for rival in rivals if rival.contender.zero in stages]
            yield from _speed(result, matched, 1.0 if on_gpu else targets.get(link))
    sharded = [rival for rival in rivals if rival.contender.zero == 3]
    if contender.zero == 3 and sharded and link in MEMORY_TARGETS:
        least = min(sharded, key=attrgetter("peak_bytes"))
        ratio, target = result.peak_bytes / least.peak_bytes, 1.0 if on_gpu else MEMORY_TARGETS[link]
        yield Verdict(contender.name, "memory", least.contender.name, ratio, target, at_most=True)
    if on_gpu:
        return
    if contender.zero == 3 and contender.compiled:
        eager = [other for other in ours if other.contender.zero == 3 and not any(_class(other))]
        yield from _speed(result, eager, INDUCTOR_TARGETS.get(link))
    if setting.workload.name == "reference":
        yield Verdict(contender.name, "first step, s", "", result.first_step_seconds, FIRST_STEP_SECONDS, at_most=True)


def _automatic(contest: Contest, result: Result) -> Iterator[Verdict]:
    setting = contest.setting
    if (setting.workload.name, setting.world_size, setting.link.name) == ("reference", 2, "1gbit"):
        yield from _speed(result, [each for each in contest.results if each.contender.kind == "alone"], AUTO_TARGET)


def _chunked(result: Result, rivals: list[Result]) -> Iterator[Verdict]:
    plain, rewritten = (
        [each for each in rivals if bool(each.contender.options.get("chunk")) == flag] for flag in (0, 1)
    )
    only_loss = "outputs" in result.contender.options
    for peers, target in (
        [(plain, NO_LOGITS_TARGET), (rewritten, CHUNKED_TARGET)] if only_loss else [(plain, LOGITS_TARGET)]
    ):
        if peers:
            least = min(peers, key=attrgetter("peak_bytes"))
            ratio = result.peak_bytes / least.peak_bytes
            yield Verdict(result.contender.name, "memory", least.contender.name, ratio, target, at_most=True)
        yield from _speed(result, peers, 1.0)


def _tensor(setting: Setting, result: Result, rivals: list[Result], peers: list[Result]) -> Iterator[Verdict]:
    contender, link = result.contender, setting.link.name
    if (setting.workload.name, setting.world_size, setting.device) != ("reference", 2, "cpu"):
        return
    if contender.options.get("outputs") != ["loss"]:  # the fast peers never gather the logits
        return
    if contender.options.get("shared_batch") and rivals:
        fastest = min(rivals, key=_step)
        yield from _speed(result, rivals, TENSOR_TARGETS.get(link))
        ratio = result.peak_bytes / fastest.peak_bytes
        yield Verdict(contender.name, "memory", fastest.contender.name, ratio, TENSOR_MEMORY_TARGET, at_most=True)
    ddp = [peer for peer in peers if peer.contender.kind == "ddp" and peer.contender.compiled == contender.compiled]
    yield from _speed(result, ddp, TENSOR_DDP_TARGETS.get(link))


def _context(setting: Setting, result: Result, peers: list[Result]) -> Iterator[Verdict]:
    if (setting.workload.name, setting.world_size, setting.link.name) != ("long", 2, "1gbit"):
        return
    if result.contender.options.get("outputs") != ["loss"]:  # Ulysses never gathers the logits
        return
    yield from _speed(result, [peer for peer in peers if peer.contender.context_parallel], ULYSSES_TARGET)
    for alone in (peer for peer in peers if peer.contender.kind == "one-rank"):
        yield from _speed(result, [alone], ONE_RANK_TARGET)
        ratio = result.activation_bytes / alone.activation_bytes
        yield Verdict(
            result.contender.name, "activations", alone.contender.name, ratio, ACTIVATIONS_TARGET, at_most=True
        )


def _expert(setting: Setting, result: Result, rivals: list[Result]) -> Iterator[Verdict]:
    if (setting.world_size, setting.link.name) != (2, "1gbit") or not result.contender.expert_parallel:
        return
    yield from _speed(result, rivals, EXPERT_TARGET)
    if sharded := [rival for rival in rivals if rival.contender.zero or rival.contender.expert_parallel]:
        least = min(sharded, key=attrgetter("peak_bytes"))
        ratio = result.peak_bytes / least.peak_bytes
        yield Verdict(result.contender.name, "memory", least.contender.name, ratio, 1.0, at_most=True)


def _pipeline(result: Result, rivals: list[Result], ours: list[Result]) -> Iterator[Verdict]:
    schedule = result.contender.options.get("schedule")
    yield from _speed(result, [rival for rival in rivals if rival.contender.options["schedule"] == schedule], 1.0)
    if result is min(ours, key=_step):
        yield from _speed(result, rivals, BEST_PIPELINE_TARGET, "speed, best of each")
    if result.idle is not None and result.predicted_bubble is not None:
        points = 100 * abs(result.idle - result.predicted_bubble)
        yield Verdict(result.contender.name, "bubble, points off", "predicted", points, BUBBLE_POINTS, at_most=True)
