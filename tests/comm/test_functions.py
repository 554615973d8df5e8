"""Every function gives what torch's gives, on three ranks and on a subgroup, timed or not."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar import comm
from tests.ranks import run

GLOO_HAS_ALL_TO_ALL = torch.__version__ >= "2.13"


def arguments(rank, members):
    """Fresh keyword arguments for each collective, by torch's name."""
    size, root = len(members), members[-1]

    def data(length=4, salt=0):
        return torch.arange(length) * 1.0 + 10 * rank + salt

    def each(length=4):
        return [data(length, 100 * index) for index in range(size)]

    return {
        "all_reduce": dict(tensor=data(), op=dist.ReduceOp.MAX),
        "all_reduce_coalesced": dict(tensors=[data(), data(2)]),
        "reduce": dict(tensor=data(), dst=root, op=dist.ReduceOp.PRODUCT),
        "reduce_scatter": dict(output=data(), input_list=each()),
        "reduce_scatter_tensor": dict(output=data(), input=data(4 * size), op=dist.ReduceOp.MIN),
        "all_gather": dict(tensor_list=each(), tensor=data()),
        "all_gather_into_tensor": dict(output_tensor=data(4 * size), input_tensor=data()),
        "all_gather_coalesced": dict(
            output_tensor_lists=[[data(), data(2)] for _ in members], input_tensor_list=[data(), data(2)]
        ),
        "gather": dict(tensor=data(), gather_list=each() if rank == root else None, dst=root),
        "broadcast": dict(tensor=data(), src=root),
        "scatter": dict(tensor=data(), scatter_list=each() if rank == root else None, src=root),
        **({"all_to_all": dict(output_tensor_list=each(), input_tensor_list=each())} if GLOO_HAS_ALL_TO_ALL else {}),
        "all_to_all_single": dict(output=data(2 * size), input=data(2 * size)),
        "barrier": {},
    }


SYNONYMS = {
    "inference_all_reduce": "all_reduce",
    "reduce_scatter_fn": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "allgather_fn": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
}


def check_collectives(rank, members, group):
    names = {name: name for name in arguments(rank, members)} | SYNONYMS
    for (name, torch_name), async_op in itertools.product(names.items(), (False, True)):
        ours, theirs = (arguments(rank, members)[torch_name] for _ in range(2))
        getattr(dist, torch_name)(**theirs, group=group)
        handle = getattr(comm, name)(**ours, group=group, async_op=async_op)
        if async_op:
            handle.wait()
        else:
            assert handle is None
        assert repr(ours) == repr(theirs), name


def check_pairs_and_objects(rank, members, group):
    place = members.index(rank)
    ahead, behind = members[(place + 1) % len(members)], members[place - 1]
    results = []
    for module in comm, dist:
        mine, got = torch.tensor([rank + 1.0]), torch.zeros(3, 1)
        sending = module.isend(mine, dst=ahead, group=group, tag=3)
        source = module.recv(got[0], group=group, tag=3)
        sending.wait()
        receiving = module.irecv(got[1], src=behind, group=group)
        module.send(mine * 2, dst=ahead, group=group)
        assert isinstance(receiving, dist.Work) and receiving.wait()
        ops = [module.P2POp(module.isend, mine * 3, ahead, group), module.P2POp(module.irecv, got[2], behind, group)]
        for handle in module.batch_isend_irecv(ops):
            handle.wait()
        objects, gathered = [{"from": rank}], [None] * len(members)
        module.broadcast_object_list(objects, src=members[-1], group=group)
        module.all_gather_object(gathered, ("rank", rank), group=group)
        module.monitored_barrier(group, wait_all_ranks=True)
        results.append((source, got.tolist(), objects, gathered))
    assert results[0] == results[1]
    assert results[0][1] == [[behind + 1], [2 * behind + 2], [3 * behind + 3]]


def compare_with_torch(rank, world_size):
    warnings.simplefilter("ignore")  # torch deprecates some names, and warns non-members
    subgroup = comm.new_group(ranks=[0, 2], backend="gloo")
    for enabled in False, True:
        comm.configure(enabled=enabled)
        for members, group in ([0, 1, 2], None), ([0, 2], subgroup):
            if rank in members:
                check_collectives(rank, members, group)
                check_pairs_and_objects(rank, members, group)
            else:
                assert comm.all_reduce(torch.ones(1), group=group, async_op=True) is None
    return {(row.name, row.group_size): row.nbytes for row in comm.log_summary(show_straggler=True).rows}


def test_every_function_equals_torch_and_is_logged_with_its_whole_buffer():
    sizes = run(3, compare_with_torch)[0]
    for size in 2, 3:
        for name in "all_reduce", "inference_all_reduce", "reduce", "broadcast":
            assert sizes[name, size] == 16
        for name in "reduce_scatter", "reduce_scatter_tensor", "all_gather", "allgather_fn", "gather", "scatter":
            assert sizes[name, size] == 16 * size
        assert sizes.get(("all_to_all", size)) == (16 * size if GLOO_HAS_ALL_TO_ALL else None)
        assert sizes["all_reduce_coalesced", size] == 24
        assert sizes["monitored_barrier", size] == sizes["all_gather_object", size] == 0
    assert sizes["isend", 2] == sizes["recv", 2] == sizes["batch_isend_irecv (send)", 2] == 4


def use_deepspeed_spelling(rank, world_size):
    mine, flat, part = torch.tensor([rank + 1.0]), torch.zeros(3), torch.zeros(1)
    comm.all_gather_into_tensor(output_tensor=flat, tensor=mine)
    comm.reduce_scatter_tensor(output_tensor=part, tensor=flat, op=comm.ReduceOp.SUM)
    assert (flat.tolist(), part.item()) == ([1, 2, 3], 3 * rank + 3)
    comm.all_to_all_single(output=flat, tensor=mine.repeat(3) * 2)
    assert flat.tolist() == [2, 4, 6]
    outputs = [torch.zeros(3), torch.zeros(6)]
    assert comm.all_gather_coalesced(outputs, [mine, mine.repeat(2)], async_op=True).wait()
    assert [output.tolist() for output in outputs] == [[1, 2, 3], [1, 1, 2, 2, 3, 3]]
    for op, expected in {
        "SUM": 18,
        "PRODUCT": 210,
        "MIN": 5,
        "MAX": 7,
        "BAND": 4,
        "BOR": 7,
        "BXOR": 4,
        "AVG": 6,
    }.items():
        value = torch.tensor([rank + 5], dtype=torch.float32 if op == "AVG" else torch.int64)
        comm.all_reduce(value, getattr(comm.ReduceOp, op))
        assert value.item() == expected, op
    group = comm.new_group([1, 2])
    assert (comm.get_rank(group), comm.get_world_size(group)) == [(-1, -1), (0, 2), (1, 2)][rank]
    if rank:
        assert (comm.get_all_ranks_from_group(group), comm.get_global_rank(group, 1)) == ([1, 2], 2)
    assert (comm.get_world_group(), comm.get_local_rank()) == (dist.group.WORLD, rank)
    assert comm.get_all_ranks_from_group() == [0, 1, 2]
    comm.barrier()
    comm.destroy_process_group()
    assert not comm.is_initialized()


def test_deepspeed_keywords_reductions_and_groups_work():
    run(3, use_deepspeed_spelling)


def make_mesh(rank, world_size):
    with pytest.raises(autopar.UsageError, match="must multiply to 4"):
        comm.initialize_mesh_device((2, 3), ("a", "b"))
    mesh = comm.initialize_mesh_device((2, 2), ("replica", "shard"))
    return [comm.get_all_ranks_from_group(mesh.get_group(name)) for name in ("replica", "shard")]


def test_ranks_fill_a_mesh_row_by_row():
    assert run(4, make_mesh)[2] == [[0, 2], [2, 3]]


def test_other_names_are_torchs_own():
    assert comm.gather_object is dist.gather_object and comm.group is dist.group
    assert comm.has_all_gather_into_tensor() and comm.has_reduce_scatter_tensor()
    assert comm.has_all_reduce_coalesced() and comm.has_coalescing_manager()
    assert not hasattr(comm, "all_gather_everything")
