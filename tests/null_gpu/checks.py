"""What must hold for the logs of any job, given as a list by rank."""

import itertools
from collections import defaultdict, deque

from tests.null_gpu.log import of_kind

_OPPOSITE = {"send": "receive", "receive": "send"}


def check_job(logs):
    check_devices(logs)
    check_pointers(logs)
    check_collectives(logs)
    check_messages(logs)
    check_order(logs)


def check_devices(logs):
    for rank, log in enumerate(logs):
        for touch in of_kind("touch", log):
            assert touch["device"] == rank, f"rank {rank} touches device {touch['device']}, in {touch['call']}"


def check_pointers(logs):
    for rank, log in enumerate(logs):
        for kernel in of_kind("kernel", log):
            assert not kernel["null"], f"rank {rank} launches {kernel['name']} with a null pointer"


def check_collectives(logs):
    """The members of a communicator issue the same collectives, in the same order."""
    for name, ranks in _communicators(logs).items():
        sequences = [[_operands(call) for call in _calls(logs[rank], name) if not _is_message(call)] for rank in ranks]
        for index, calls in enumerate(itertools.zip_longest(*sequences)):
            assert len(set(calls)) == 1, f"ranks {ranks} differ in their collective {index}: {calls}"


def check_messages(logs):
    """Each send has a receive of its size and type."""
    for name, ranks in _communicators(logs).items():
        for (sender, source), (receiver, target) in itertools.product(enumerate(ranks), repeat=2):
            sent, received = (
                [(c["count"], c["type"]) for c in _calls(logs[rank], name) if (c["call"], c["peer"]) == end]
                for rank, end in ((source, ("send", receiver)), (target, ("receive", sender)))
            )
            for index, (one, other) in enumerate(itertools.zip_longest(sent, received)):
                assert one == other, f"message {index} from rank {source} to {target}: sent {one}, received {other}"


def check_order(logs):
    """The job would end even if each rank's launches ran one at a time, across all of its communicators."""
    members = _communicators(logs)
    queues = [
        deque(list(calls) for _, calls in itertools.groupby(of_kind("nccl", log), lambda call: call["launch"]))
        for log in logs
    ]

    def meeting(rank, call):
        """The call and those that it needs, each with its rank, if all of them are running."""
        ranks = members[call["communicator"]]
        if _is_message(call):
            needs = [
                (rank, call["call"], call["peer"]),
                (ranks[call["peer"]], _OPPOSITE[call["call"]], ranks.index(rank)),
            ]
        else:
            needs = [(other, call["call"], call["peer"]) for other in ranks]
        found = []
        for other, *wanted in needs:
            running = _calls(queues[other][0], call["communicator"]) if queues[other] else []
            found += [(other, theirs) for theirs in running if [theirs["call"], theirs["peer"]] == wanted][:1]
        return found if len(found) == len(needs) else None

    while running := [(rank, call) for rank, queue in enumerate(queues) if queue for call in queue[0]]:
        met = next(filter(None, itertools.starmap(meeting, running)), None)
        assert met, f"ranks wait for each other: {running}"
        for rank, call in met:
            queues[rank][0].remove(call)
            if not queues[rank][0]:
                queues[rank].popleft()


def _communicators(logs):
    """Each communicator's ranks, in the order of its members."""
    joined = defaultdict(list)
    for rank, log in enumerate(logs):
        for made in of_kind("communicator", log):
            joined[made["name"]].append((made["member"], rank, made["size"]))
    for entries in joined.values():
        members, ranks, sizes = zip(*sorted(entries))
        assert members == tuple(range(max(*sizes, len(ranks)))), f"only ranks {ranks} join a communicator of {sizes[0]}"
    return {name: [rank for _, rank, _ in sorted(entries)] for name, entries in joined.items()}


def _calls(log, communicator):
    return [call for call in of_kind("nccl", log) if call["communicator"] == communicator]


def _is_message(call):
    return call["call"] in _OPPOSITE


def _operands(call):
    return tuple(call[field] for field in ("call", "count", "type", "reduction", "peer"))
