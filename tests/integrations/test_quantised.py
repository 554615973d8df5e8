"""Frozen, quantised weights beside adapters, and 8-bit optimizers."""

import copy
import functools
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import autopar
from autopar.runtime.sharded import ShardedTensor
from tests import models, oracle, ranks
from tests.eager.support import Block, Stack, in_order, rows

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.slow

CONFIGS = {
    "4 bits": lambda: hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "4 bits as floats": lambda: hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16),
    "8 bits": lambda: hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao": lambda: hf.TorchAoConfig(ao.Int8WeightOnlyConfig()),
}


def qlora(folder, kind):
    base = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=CONFIGS[kind](), device_map="cpu")
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules="all-linear")
    return peft.get_peft_model(base, adapters).train()


def without_broadcasts(model):
    return nn.parallel.DistributedDataParallel(model, init_sync=False)  # it cannot send torchao's tensors


def trained(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("kind", "zero", "said"),
    [
        ("4 bits", 3, "sharded"),
        ("4 bits", 1, "replicated; zero=3"),
        ("4 bits as floats", 3, "replicated, since"),
        ("8 bits", 3, "replicated, since"),
        ("torchao", 3, "replicated, since"),
    ],
)
@ranks.on_ranks(2)
def test_adapters_train_as_under_ddp_and_resume(rank, tmp_path, kind, zero, said):
    if rank == 0:
        models.llama(hidden_size=64, intermediate_size=128, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    torch.distributed.barrier()
    warnings.simplefilter("ignore" if "since" in said else "error", autopar.OpaqueWarning)

    def batches(step, rank):
        return models.tokens(step, rank, 2, 6 + step)

    def built(wrap):
        torch.manual_seed(0)
        return wrap(qlora(tmp_path / "base", kind))

    ddp = built(without_broadcasts)
    losses = oracle.train(ddp, batches, rank)
    model = built(functools.partial(autopar.compile, strategy=dict(zero=zero)))
    kinds = [type(parameter) for parameter in ddp.parameters()]
    oracle.assert_close(oracle.train(model, batches, rank), losses)
    (line,) = autopar.explain(model).quantised
    assert line.startswith("7 of class") and f": {said}" in line
    assert any(isinstance(p, ShardedTensor) and p.dtype is torch.uint8 for p in model.parameters()) == (
        said == "sharded"
    )
    with autopar.unsharded(model):
        oracle.assert_close(trained(model), trained(ddp.module))
        assert [type(parameter) for parameter in model.parameters()] == kinds

    autopar.save(tmp_path / "run", model)
    resumed = built(functools.partial(autopar.compile, strategy=dict(zero=zero)))
    autopar.load(tmp_path / "run", resumed)
    with torch.no_grad():
        expected = ddp(**batches(0, rank)).loss
        oracle.assert_close(resumed(**batches(0, rank)).loss, expected)
        evaluated = resumed.eval()(**batches(0, rank)).loss.item()
        assert evaluated == pytest.approx(expected.item(), rel=1e-3)  # on other kernels
        if said == "sharded":
            oracle.assert_close(copy.deepcopy(model)(**batches(0, rank)).loss, expected)


class Marked(nn.Parameter):
    pass


@ranks.on_ranks(1)
def test_a_subclass_that_is_trained_is_refused_until_it_is_frozen(rank):
    model = Stack(in_order, 2)
    model.layers[0].up.weight = Marked(model.layers[0].up.weight.detach())
    with pytest.raises(autopar.UsageError, match=r"Freeze it with requires_grad_\(False\)"):
        autopar.compile(model, {})
    model.layers[0].up.weight.requires_grad_(False)
    expected = model(**rows(0, 0))
    with pytest.warns(autopar.OpaqueWarning, match="as a Marked"):
        oracle.assert_close(autopar.compile(model, {})(**rows(0, 0)), expected)


def eight_bit(name):
    from torchao.optim import AdamW8bit

    return functools.partial({"bitsandbytes": bnb.optim.AdamW8bit, "torchao": AdamW8bit}[name], lr=1e-3, eps=1e-4)


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
@ranks.on_ranks(2)
def test_an_8_bit_optimizers_state_is_sharded_and_saved_or_a_warning_says_so(rank, tmp_path, name):
    make, optimizer = functools.partial(Stack, in_order, 1, functools.partial(Block, 8, 1024)), eight_bit(name)

    def steps(model, stepper, numbers):
        for number in numbers:
            model(**rows(number, rank)).backward()
            stepper.step()
            stepper.zero_grad()

    def built(wrap):
        torch.manual_seed(0)
        return (model := wrap(make())), optimizer(model.parameters())

    with torch.compiler.set_stance("force_eager"):  # spares compiling torchao's update
        steps(*(ddp := built(nn.parallel.DistributedDataParallel)), range(3))
    model, stepper = built(functools.partial(autopar.compile, strategy=dict(zero=3)))
    if name == "torchao":
        with pytest.warns(RuntimeWarning, match="keeps its state 'exp_avg' whole"):
            steps(model, stepper, range(2))
    else:
        steps(model, stepper, range(2))
        state = stepper.state[model.layers[0].up.weight]
        assert isinstance(state["state1"], ShardedTensor) and state["state1"].dtype is torch.uint8
        autopar.save(tmp_path, model, stepper)
        model, stepper = built(functools.partial(autopar.compile, strategy=dict(zero=1)))
        autopar.load(tmp_path, model, stepper)
    steps(model, stepper, range(2, 3))
    oracle.assert_close(oracle.whole_state(model), ddp[0].module.state_dict())
