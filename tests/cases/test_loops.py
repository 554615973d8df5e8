"""Optimizers and training loops of every habit give DDP's results, at every stage and partition."""

import contextlib

import pytest
import torch
from torch import nn

import autopar
from tests.cases.scripts import Net, TiedLM, loop
from tests.models import features, tokens
from tests.oracle import STRATEGIES, adamw, assert_close, assert_equals_ddp, sgd, train_plain, whole_state
from tests.ranks import on_ranks


@on_ranks(2)
def test_weights_edited_through_data_between_steps(rank):
    def edit(module, step):
        for parameter in module.parameters():
            parameter.data.mul_(0.9)
        module.layers[0].weight.data[step].zero_()
        module.layers[1].bias.data = torch.full((50,), 0.1 * step)

    assert_equals_ddp(rank, Net, loop(before=edit))


@on_ranks(3)
def test_stock_clipping(rank):
    def clip(module, step):
        return nn.utils.clip_grad_norm_(module.parameters(), 0.01, (2, float("inf"), 1)[step]).item()

    assert_equals_ddp(rank, Net, loop(after_backward=clip))


@on_ranks(3)
def test_our_clipping(rank):
    def clip(module, step):
        norm_type = (2, float("inf"), 1)[step]
        if "no_sync" in vars(module):
            return autopar.clip_grad_norm_(module, 0.01, norm_type)
        return nn.utils.clip_grad_norm_(module.parameters(), 0.01, norm_type)

    assert_equals_ddp(rank, TiedLM, loop(tokens, after_backward=clip))


@on_ranks(2)
def test_muon(rank):
    assert_equals_ddp(rank, Net, loop(optimizer=lambda ps: torch.optim.Muon([p for p in ps if p.ndim == 2], lr=0.002)))


@pytest.mark.slow
@on_ranks(2)
def test_adafactor(rank):
    assert_equals_ddp(rank, Net, loop(optimizer=torch.optim.Adafactor))


@pytest.mark.slow
@on_ranks(2)
def test_an_optimizer_built_before_compile(rank):
    for make in (adamw, torch.optim.Adagrad):
        _, expected = train_plain(Net, features, 2, make)
        for strategy in STRATEGIES:
            torch.manual_seed(rank)
            model = Net()
            optimizer = make(model.parameters())
            autopar.compile(model, strategy)
            loop(optimizer=lambda _, optimizer=optimizer: optimizer)(model, model, rank)
            assert_close(whole_state(model), expected, strategy)


@on_ranks(2)
def test_evaluation_between_steps(rank):
    def script(model, module, rank):
        def evaluate(module, step):
            module.eval()
            with torch.inference_mode() if step == 1 else torch.no_grad():
                outputs.append(model(tokens(step, rank, 3, 5)["input_ids"])["logits"].clone())
            module.train()

        outputs = []
        return loop(tokens, before=evaluate)(model, module, rank), outputs

    assert_equals_ddp(rank, TiedLM, script)


@pytest.mark.slow
@on_ranks(2)
def test_accumulating_two_lengths(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(3):
            with model.no_sync():
                model(**tokens(step, rank, length=8))["loss"].backward()
                if step == 1:  # throws the first part away
                    optimizer.zero_grad(set_to_none=False)
                    model(**tokens(step + 5, rank, length=8))["loss"].backward()
            model(**tokens(step, rank, length=12))["loss"].backward()
            if step == 2:  # and once more, without no_sync
                model(**tokens(step + 5, rank, length=12))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, TiedLM, script)


@on_ranks(2)
def test_a_step_on_unaveraged_gradients_is_refused(rank):
    for zero in (0, 1):
        model = autopar.compile(Net(), dict(zero=zero))
        optimizer = sgd(model.parameters())
        with autopar.no_sync(model):
            model(**features(0, rank)).backward()
        with pytest.raises(autopar.UsageError, match="no_sync"):
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()


@on_ranks(2)
def test_a_loss_from_returned_logits_with_a_regulariser(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(3):
            output = model(**tokens(step, rank))
            loss = output["logits"].logsumexp(-1).mean() if step else output["hidden"].sum(0).square().mean()
            (loss + 0.1 * module.mix.weight.square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    assert_equals_ddp(rank, TiedLM, script)


@on_ranks(2)
def test_loss_fn_makes_the_call_return_the_loss(rank):
    def loss_fn(output, batch):
        return nn.functional.cross_entropy(output["logits"].flatten(0, 1), batch["labels"].flatten())

    class WithLoss(TiedLM):
        def forward(self, **batch):
            return loss_fn(super().forward(**batch), batch)

    losses, state = train_plain(WithLoss, tokens, 2)
    torch.manual_seed(0)
    model = autopar.compile(TiedLM(), dict(zero=3), loss_fn=loss_fn)
    assert_close(loop(tokens)(model, model, rank), losses[rank])
    assert_close(whole_state(model), state)


@on_ranks(2)
def test_a_submodule_called_outside_forward(rank):
    def script(model, module, rank):
        optimizer = sgd(module.parameters())
        for step in range(2):
            output = model(**tokens(step, rank))
            (output["loss"] + module.lm_head(output["hidden"]).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equals_ddp(rank, TiedLM, script, STRATEGIES[::3])


@on_ranks(2)
def test_two_calls_in_one_loss_and_a_retained_graph(rank):
    def two_calls(model, step, rank):
        return model(**features(step, rank)) + 2 * model(**features(step + 5, rank))

    torch.manual_seed(0)
    plain = Net()
    sum(two_calls(plain, 0, each) for each in range(2)).backward()
    for strategy in STRATEGIES[::3]:
        torch.manual_seed(0)
        model = autopar.compile(Net(), strategy)
        loss = two_calls(model, 0, rank)
        loss.backward(retain_graph=True)
        loss.backward()
        for found, expected in zip(model.parameters(), plain.parameters()):
            assert torch.allclose(found.grad, expected.grad, atol=1e-6), strategy
        with pytest.raises((RuntimeError, autopar.RankError), match="second time"):
            loss.backward()


@on_ranks(2)
def test_a_step_between_forward_and_backward_is_refused(rank):
    for strategy in STRATEGIES[::3]:
        model = autopar.compile(Net(), strategy)
        loss = model(**features(0, rank))
        with torch.no_grad():
            model.layers[1].weight.add_(1)
        with pytest.raises(autopar.Error, match="modified in place"):
            loss.backward()


@on_ranks(2)
def test_a_clean_forward_needs_no_other_rank_below_stage_3(rank):
    for strategy in STRATEGIES[:7]:
        model = autopar.compile(Net(), strategy)
        loop()(model, model, rank)
        with contextlib.nullcontext() if rank else torch.no_grad():
            found = None if rank else model(**features(7, 0, rows=3))
        torch.distributed.barrier()
        with autopar.unsharded(model):
            assert rank or torch.allclose(found, model(**features(7, 0, rows=3)))
