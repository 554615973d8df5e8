"""The functions that a training script calls."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import socket
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from .capture import Call, Captures, Settings
from .capture.collector import collecting_rarely
from .capture.quantised import keep_packing, plain_parts
from .capture.ties import find_ties, release_hook_results
from .comm.launch import init_distributed, local_device, rank_and_size
from .cost.hardware import Hardware, HardwareLike, as_hardware, default_hardware
from .distributed.control.plane import ControlPlane
from .distributed.members import Members
from .distributed.signals import refuse_in_signal_handler
from .driver.compiler import Compiler
from .driver.refusals import refuse_offload
from .driver.settings import mesh_for, node_size_for, settings_for, settings_to_plan
from .errors import UsageError
from .ir import Plan
from .report.dump import dumps_to
from .report.planning import check_request
from .runtime import model as compiled
from .runtime import sharded
from .runtime.agreement import agree_on_placement
from .runtime.comm_context import CommContext
from .runtime.engine import Engine
from .runtime.inductor import require_compiler
from .runtime.initialise import Initialiser, meta_tensors
from .runtime.peers import cut_for
from .runtime.weights import Weights
from .search import search
from .search.auto import choose_together, largest_example, prepare
from .search.batches import with_rows
from .search.choice import Choice
from .strategy import Strategy, StrategyLike, as_strategy
from .strategy.options import AutoStrategy, sharers_of
from .torch_compat.dynamo import asks_for_inductor, remove_dynamo, unwrapped

Model = TypeVar("Model", bound=nn.Module)
LossFunction = Callable[[Any, Any], Tensor]


def compile(
    model: Model,
    strategy: StrategyLike,
    *,
    example: Any = None,
    loss_fn: LossFunction | None = None,
    hardware: HardwareLike | None = None,
    dump: str | os.PathLike[str] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> Model:
    """Convert the model in place for parallel training, and return it. Every rank calls this.

    `strategy` is a `Strategy`, a dict of its fields, or the path of a TOML or JSON file. `example` is one batch: a dict
    of keyword arguments, a tuple, or a tensor. With `loss_fn(output, batch)`, calling the model returns that loss.
    `dump` is a folder that receives the plan after each pass, once the first call has made one. With a
    `process_group`, only its members call this and train the model, and ranks are counted within it.

    The strategy `"auto"` needs an example. It measures the machine, unless `hardware` names a preset or a file.
    """
    strategy, machine, choice = as_strategy(strategy), None if hardware is None else as_hardware(hardware), None
    given, model, members = model, unwrapped(model), Members.of(process_group)
    settings = _settings_to_compile(given, strategy, example, loss_fn)
    control = _meet_the_other_ranks(settings, strategy, machine, members)
    hosts = control.all_gather_object("compile", socket.gethostname()) if strategy.hierarchical is True else [""]
    initialiser, captures = Initialiser(model, settings.device, control), Captures(settings)
    try:
        if isinstance(strategy, AutoStrategy):
            choice, machine = choose_together(strategy, captures, example, machine, control)
            strategy = choice.strategy
            if mesh_for(strategy, members.size).divides_model:  # peers' graphs agree only if their pasts do
                captures = Captures(settings)
        if strategy.backend == "inductor" or settings.fuses or any(map(asks_for_inductor, model.modules())):
            require_compiler(settings.device)
        mesh = mesh_for(strategy, members.size)
        node_size = node_size_for(strategy, mesh, hosts.count(hosts[0]))
        compiler = Compiler(captures, strategy, mesh, node_size, machine, choice, rank=members.rank)
        compiler.instruments += dumps_to(dump, members.rank)
        _warn_of_ties(compiler)
        placed, expected = _decide_placement(compiler, strategy, example, control)

        # Up to here the model's parameters are as they were.
        comm_context = CommContext(mesh, settings.device, control, strategy.timeout)
        weights = Weights(settings.parameters, comm_context)
        weights.place(placed)
        for parameter in settings.foreign.values():
            for part in plain_parts(parameter):
                comm_context.broadcast(part)
        initialiser.run()
        comm_context.ledger.initialising = initialiser.had_meta_tensors
        engine = Engine(compiler, comm_context, weights, placed)
        engine.latest = expected
        remove_dynamo(given)
        compiled.install(model, engine, initialiser)
    except BaseException as error:
        control.fail(error)
        raise
    return given


def _settings_to_compile(model: nn.Module, strategy: Strategy, example: Any, loss_fn: LossFunction | None) -> Settings:
    """Check what this rank alone can check, and choose its device."""
    if isinstance(strategy, AutoStrategy) and example is None:
        raise UsageError("An automatic strategy needs example=, the largest batch that a rank will be given.")
    if compiled.find_forward(model):
        raise UsageError("This model is compiled already. To change the strategy, build it again and load its weights.")
    settings = settings_for(model, strategy, loss_fn)
    release_hook_results(settings.model)
    keep_packing(settings.model)
    if all(parameter.is_meta for parameter in settings.parameters.values()):
        settings = dataclasses.replace(settings, device=local_device())
    refuse_offload(strategy, settings.device.type)
    return settings


def _meet_the_other_ranks(
    settings: Settings, strategy: Strategy, machine: Hardware | None, members: Members
) -> ControlPlane:
    """Start the process group and the control plane, and check that all ranks compile the same thing."""
    init_distributed(timeout=datetime.timedelta(seconds=strategy.timeout), device=settings.device)
    control, model = ControlPlane(strategy.timeout, members=members), settings.model
    ties = find_ties(model)
    described = {
        "strategy": strategy.to_dict(),
        "parameters": [f"{n}: {tuple(p.shape)} {p.dtype}" for n, p in model.named_parameters()],
        "buffers": [f"{name}: {tuple(b.shape)} {b.dtype}" for name, b in model.named_buffers()],
        "tensors on the meta device": meta_tensors(model),
        "tensors that share memory": [str(tie) for tie in ties],
        "device type": settings.device.type,
        "hardware": repr(machine),
    }
    control.check_equal("compile", described).result()
    for tie in ties:
        if settings.parameters[tie.parameter].is_meta:
            raise UsageError(
                f"{tie} on the meta device, and would each get their own. Keep one Parameter, and transpose or "
                f"detach it in forward; or build the model on a real device."
            )
    return control


def _warn_of_ties(compiler: Compiler) -> None:
    if (ties := compiler.ties) and compiler.mesh.shard > 1:
        others = f", as do {len(ties) - 1} more pairs" if ties[1:] else ""
        warnings.warn(
            f"{ties[0]}{others}. Such parameters stay whole on every rank. To shard them, keep one Parameter, and "
            f"transpose or detach it in forward.",
            stacklevel=3,
        )


def _decide_placement(compiler: Compiler, strategy: Strategy, example: Any, control: ControlPlane) -> tuple[Plan, Plan]:
    """Collective: return the plan that places the parameters, and the one that `explain` shows until the first call."""
    captures, settings = compiler.captures, compiler.captures.settings

    call = None if example is None else Call.of_example(example, settings.parameters, settings.device.type)
    if not compiler.is_cut and call:
        call = cut_for(call, compiler, control, largest_example(call, control) if strategy.memory_limit else 0)
    elif not compiler.is_cut and meta_tensors(settings.model):
        raise UsageError(
            "A model on the meta device is cut into stages, or split, before it gets memory. Pass example=."
        )
    elif call and strategy.partition != "rows":
        first, _ = captures.get(call)
        used = [name for group in compiler.own_order(first).forward for name in group]
        compiler.assign_owners_in(control.all_gather_object("compile", None if control.members.rank else used, [0])[0])
    placed = compiler.placement()
    agree_on_placement(placed, control)
    if call is None or not strategy.memory_limit or (compiler.mesh.divides_model and not placed.choice):
        return placed, placed
    # A step that cannot fit is refused before anything changes.
    first, _ = (compiler.capture if compiler.staging else captures.get)(call)
    return placed, compiler.plan(first, compiler.own_order(first))


@collecting_rarely()
def plan(
    model: nn.Module,
    strategy: StrategyLike,
    example: Any,
    world_size: int,
    *,
    loss_fn: LossFunction | None = None,
    hardware: HardwareLike | None = None,
    symbolic: bool = False,
    dump: str | os.PathLike[str] | None = None,
    global_batch: int | None = None,
) -> Plan:
    """Compile a training step for `world_size` ranks, with no process group and no device. Weights may be meta.

    `hardware` is a preset's name, such as "h100", or the path of a hardware file. With `symbolic`, the example's
    dimensions are symbols, and `explain` can evaluate the plan at other sizes. `dump` is as in `compile`.
    Given the `global_batch`, the tokens of one step on all ranks, an automatic strategy also chooses the rows of a
    call and the calls in a step.
    """
    check_request(model, example, world_size)
    strategy = as_strategy(strategy)
    machine = (
        default_hardware(settings_for(model, strategy, loss_fn).device) if hardware is None else as_hardware(hardware)
    )
    choice = None
    if isinstance(strategy, AutoStrategy):
        outcome = search(*prepare(model, strategy, example, world_size, machine, global_batch, loss_fn))
        choice, whole = Choice.of(outcome, chose_rows=global_batch is not None), outcome.plan
        if whole and not (symbolic or dump):
            found = whole.compiler.plan(whole.capture, whole.compiler.own_order(whole.capture))
            return dataclasses.replace(found, strategy=choice.strategy, choice=choice)
        strategy = choice.strategy
    elif global_batch is not None:
        raise UsageError("global_batch has no effect without an automatic strategy. Set assumed_accumulation instead.")
    settings = settings_to_plan(model, strategy, loss_fn, world_size, machine)
    call = Call.of_example(example, settings.parameters, settings.device.type)
    call = with_rows(call, choice.rows) if choice and choice.rows else call
    mesh = mesh_for(strategy, world_size)
    node_size = node_size_for(strategy, mesh, machine.node_size)
    compiler = Compiler(Captures(settings, symbolic, run=False), strategy, mesh, node_size, machine, choice)
    with contextlib.ExitStack() as stack:
        compiler.instruments += [stack.enter_context(contextlib.closing(each)) for each in dumps_to(dump)]
        captured = compiler.capture_to_plan(call)
        return compiler.plan(captured, compiler.own_order(captured))


def data_parallel(model_or_strategy: nn.Module | StrategyLike) -> tuple[int, int]:
    """Return the index of the batch that this rank is to feed in each step, and the number of batches, for a sampler.

    They are the rank and the number of ranks, unless the ranks of a tensor or context group share a batch. Given a
    strategy, it counts the ranks of the default process group, or those that the launcher has announced.
    """
    if isinstance(model_or_strategy, nn.Module):
        engine = compiled.forward_of(model_or_strategy).engine
        strategy, rank, size = engine.strategy, engine.comm_context.rank, engine.comm_context.mesh.world_size
    else:
        strategy, (rank, size) = as_strategy(model_or_strategy), rank_and_size()
    if not strategy.shared_batch:
        return rank, size
    sharers = sharers_of(strategy)
    mesh_for(strategy, size)  # refuses a group that does not divide the ranks
    return rank // sharers, size // sharers


def no_sync(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Accumulate gradients without averaging them, as DDP's `no_sync` does. The forward call must be inside it.

    With `zero >= 2` gradients are still reduced in each backward, so that they stay sharded.
    """
    return compiled.forward_of(model).no_sync()


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients so that their norm over all ranks is at most `max_norm`, and return the norm before that."""
    engine = compiled.forward_of(model).engine
    engine.gradients.require_averaged({id(parameter) for parameter in engine.weights.parameters.values()})
    if engine.join.is_open:  # the joined ranks can follow torch's operators
        return nn.utils.clip_grad_norm_(engine.weights.parameters.values(), max_norm, norm_type)
    return sharded.clip_grad_norm_(engine.weights.parameters.values(), max_norm, norm_type)


def unsharded(model: Model) -> contextlib.AbstractContextManager[nn.Module]:
    """A block, entered by all ranks, in which the model is an ordinary one with whole weights. Edits are kept."""
    refuse_in_signal_handler("autopar.unsharded")
    return compiled.unsharded(model)
