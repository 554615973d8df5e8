import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopar.cost.simulator import DeadlockError, Task, simulate


def test_a_resource_keeps_its_order_even_when_a_later_task_is_ready():
    timeline = simulate([Task("a", "gpu", 1, ["load"]), Task("b", "gpu", 2), Task("load", "link", 5)])
    assert timeline.start == {"load": 0, "a": 5, "b": 6}
    assert (timeline.makespan, timeline.busy) == (8, {"gpu": 3, "link": 5})


def test_pure_delays_do_not_queue():
    timeline = simulate([Task("a", None, 3), Task("b", None, 2)])
    assert (timeline.end, timeline.busy) == ({"a": 3, "b": 2}, {})
    assert simulate([]).makespan == 0


@given(st.randoms(use_true_random=True))
def test_every_task_starts_as_soon_as_it_can(random):
    tasks = [Task(k, random.randrange(4), random.randrange(5), random.sample(range(k), min(k, 2))) for k in range(40)]
    end, free = {}, [0] * 4
    for key, resource, seconds, needs in tasks:
        end[key] = free[resource] = max([free[resource], *(end[need] for need in needs)]) + seconds
    assert simulate(sorted(tasks, key=lambda task: task.resource)).end == end


def test_a_long_chain_listed_backwards_needs_no_recursion():
    assert simulate(Task(k, k, 1, [k + 1] if k < 9999 else []) for k in range(10000)).makespan == 10000


def test_a_deadlock_names_only_its_cycle():
    tasks = [Task("victim", 2, 1, ["a"]), Task("a", 0, 1, ["c"]), Task("b", 0, 1), Task("c", 1, 1, ["b"])]
    with pytest.raises(DeadlockError, match=r"^deadlock: a waits for c waits for b waits for a$"):
        simulate(tasks)


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([Task("a", 0, 1), Task("a", 1, 1)], "two tasks"),
        ([Task("a", 0, 1, ["b"])], "'b', which is not a task"),
        ([Task("a", 0, float("nan"))], "takes nan"),
    ],
)
def test_malformed_tasks_are_refused(tasks, message):
    with pytest.raises(ValueError, match=message):
        simulate(tasks)
