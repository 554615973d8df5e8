"""`outputs` without a pipeline: a training call returns scalars and the named fields, and builds nothing else."""

import pytest
import torch
from torch import nn

import autopar
from tests import models, oracle, ranks
from tests.pipeline import zoo


class Heads(nn.Module):
    """The loss uses the logits and not the probe, whose weights get a gradient only if the script gives them one."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([zoo.Layer(), zoo.Layer()])
        self.head, self.probe = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, y):
        hidden = self.layers[1](self.layers[0](x))
        logits = self.head(hidden)
        loss = (logits - y).square().mean()
        return dict(loss=loss, logits=logits, flat=logits.flatten(), hidden=hidden, probe=self.probe(hidden).sigmoid())


def script(model, module, rank):
    optimizer, seen = oracle.adamw(module.parameters()), []
    for step, count in enumerate((5, 3 + rank, 7)):
        output = model(**zoo.pairs(step, rank, count))
        (output["loss"] + output["hidden"].sin().sum() + output["flat"][0]).backward()
        seen += [output["loss"], output["logits"].shape, module.probe.weight.grad is None]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return seen, model(**zoo.pairs(9, rank))


@pytest.mark.slow
@ranks.on_ranks(2)
def test_training_equals_ddp_and_evaluation_returns_everything(rank):
    strategies = [dict(zero=zero, outputs=["hidden", "flat"]) for zero in (0, 3)]
    model = oracle.assert_equals_ddp(rank, Heads, script, strategies)
    plain, gradients = Heads(), []
    plain.load_state_dict(oracle.whole_state(model))
    for output in (plain(**zoo.pairs(0, rank)), model(**zoo.pairs(0, rank))):
        output["hidden"].retain_grad()  # a part of its gradient comes through the withheld logits
        (output["loss"] + output["hidden"].sum()).backward()
        gradients.append(output["hidden"].grad)
    oracle.assert_close(*gradients)
    with pytest.raises(autopar.UsageError, match=r"does not return 'logits'.*outputs=\['logits'\]"):
        output["logits"].sum()
    assert output["logits"].requires_grad and not output["logits"].detach().requires_grad
    with pytest.raises(autopar.UsageError, match="does not return 'logits'"):
        output["logits"].backward(torch.ones(output["logits"].shape))


def test_what_only_a_withheld_output_needs_is_not_computed():
    def ops(**fields):
        return {node.target for node in autopar.plan(Heads(), fields, zoo.pairs(0, 0), 2).trace.graph.nodes}

    assert torch.ops.aten.sigmoid.default in ops() - ops(outputs=["loss"])


def test_logits_that_are_not_returned_lower_the_bound_on_memory():
    model, batch = models.llama(num_hidden_layers=1, vocab_size=4096), models.tokens(0, 0, 2, 64)
    everything, loss = (autopar.explain(autopar.plan(model, f, batch, 2)) for f in ({}, dict(outputs=["loss"])))
    assert everything.bound_bytes - loss.bound_bytes >= 2 * 64 * 4096 * 4


def test_a_field_that_the_model_lacks_and_a_model_without_a_graph_are_refused():
    with pytest.raises(autopar.StrategyError, match="Did you mean 'logits'"):
        autopar.plan(Heads(), dict(outputs=["logit"]), zoo.pairs(0, 0), 2)
    with pytest.raises(autopar.CaptureError, match="leave outputs out"):
        autopar.plan(Heads(), dict(outputs=["loss"], opaque=[""]), zoo.pairs(0, 0), 2)


class NoLoss(Heads):
    def forward(self, x, y):
        return {name: tensor for name, tensor in super().forward(x, y).items() if name in ("logits", "probe")}


def test_check_makes_its_loss_from_the_outputs_that_are_returned():
    assert autopar.check(NoLoss(), dict(zero=3, outputs=["logits"]), zoo.pairs(0, 0), 2).difference < 1e-5
