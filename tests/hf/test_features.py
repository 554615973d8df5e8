"""Features of transformers and PEFT that change a model's state or arguments as it trains. All stay compiled."""

import functools
import warnings

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import autopar
from tests import models, oracle, ranks

SHAPES = [(2, 8), (3, 6), (2, 5)]


def tokens(step, rank):
    return models.tokens(step, rank, *SHAPES[step % 3])


def reasons(model):
    return oracle.engine_of(model).captures.reasons


def distilling(output, batch=None):
    return output.loss + sum(state.square().mean() for state in output.hidden_states or ())


def checkpointing(model, on, reentrant=False):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if on:
            model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
        else:
            model.gradient_checkpointing_disable()
    return model


def against_plain(make, step, steps, strategy=None, eager=()):
    """Hold a model on one rank to the plain one. `step(model, number)` returns a loss, then anything else."""

    def train(model):
        optimizer, seen = oracle.sgd(model.parameters()), []
        for number in range(steps):
            seen.append(step(model, number))
            seen[-1][0].backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen, model.state_dict()

    torch.manual_seed(0)
    expected = train(make())
    torch.manual_seed(0)
    model = autopar.compile(make(), strategy or {})
    with warnings.catch_warnings(action="ignore" if eager else "error", category=autopar.OpaqueWarning):
        oracle.assert_close(train(model), expected)
    assert {path for found in oracle.engine_of(model).captures for path in found.opaque} == set(eager)
    return model


small = functools.partial(models.llama, num_hidden_layers=1, use_cache=False)
experts = functools.partial(models.mixtral, num_hidden_layers=1, use_cache=False, router_aux_loss_coef=1.0)


@ranks.on_ranks(1)
def test_a_model_collects_on_after_one_inside_it_has_run(rank):
    class Embeds(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = small(num_hidden_layers=0).model

        def forward(self, ids):
            return self.model(ids).last_hidden_state

    def make():
        model = small()
        model.set_input_embeddings(Embeds())
        return model

    against_plain(make, lambda model, n: [distilling(model(**models.tokens(n, rank), output_hidden_states=True))], 2)


@pytest.mark.slow
@ranks.on_ranks(1)
def test_hidden_states_and_attentions_come_and_go(rank):
    def step(model, number):
        asks = dict(output_hidden_states=True, output_attentions=True)
        output = model(**tokens(number, rank), **asks if number % 2 else {})
        with torch.no_grad():
            evaluated = model.eval()(**models.tokens(number, rank), **asks)
        model.train()
        return distilling(output), output.attentions, evaluated.hidden_states, evaluated.attentions

    assert len(reasons(against_plain(functools.partial(small, attn_implementation="eager"), step, 6))) <= 6


@ranks.on_ranks(1)
def test_a_reentrant_checkpoint_leaves_the_balancing_loss_no_gradient(rank):
    def step(model, number):
        output = model(**tokens(number, rank), output_hidden_states=True)
        assert not output.router_logits[0].requires_grad
        return distilling(output), output.aux_loss, output.router_logits

    against_plain(lambda: checkpointing(experts(output_router_logits=True), True, reentrant=True), step, 3)


@ranks.on_ranks(1)
def test_an_eager_module_takes_its_collector_with_it_only_in_calls_that_ask(rank):
    def step(model, number):
        output = model(**models.tokens(number, rank), output_router_logits=number % 2 == 1)
        return output.loss, output.router_logits

    block = "model.layers.0.mlp"
    model = against_plain(experts, step, 5, dict(opaque=[block]), eager=[block, "model"])
    assert [note.split()[0] for note in autopar.explain(model).opaque] == [block]


@pytest.mark.slow
@ranks.on_ranks(1)
def test_switching_checkpoints_and_input_gradients_in_every_step(rank):
    def make():
        return peft.get_peft_model(small(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))

    def step(model, number):
        checkpointing(model, False)
        with torch.no_grad():
            evaluated = model(**tokens(0, rank)).loss
        if number % 4 == 3:
            model.disable_input_require_grads()
            model.enable_input_require_grads()
        checkpointing(model, True, reentrant=True)  # the adapters get no gradient without the hook
        return model(**tokens(number, rank)).loss, evaluated

    assert len(reasons(against_plain(make, step, 20))) == 4


def packed(step, rank):
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    rows = [models.tokens(step, rank, 1, length)["input_ids"][0] for length in (3 + step + 2 * rank, 3)]
    return collate([dict(input_ids=row.tolist()) for row in rows])


@pytest.mark.slow
@ranks.on_ranks(2)
def test_a_pipeline_takes_them_all_at_once(rank):
    class Distils(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = experts(output_router_logits=True)

        def forward(self, **batch):
            return distilling(self.model(**batch))

    def batches(step, rank):
        return packed(step, rank) | dict(output_hidden_states=True)

    def switching(step, rank):
        checkpointing(checkpointing(model, False), True)
        return batches(step, rank)

    losses, state = oracle.train_plain(Distils, batches, 2, steps=6)
    torch.manual_seed(0)
    model = autopar.compile(experts(output_router_logits=True), dict(pipeline=2, microbatches=2), loss_fn=distilling)
    oracle.assert_close(oracle.train(model, switching, rank, steps=6), losses[rank])
    oracle.assert_close(list(oracle.whole_state(model).values()), list(state.values()))
    assert len(reasons(model)) == 2 and not autopar.explain(model).opaque
