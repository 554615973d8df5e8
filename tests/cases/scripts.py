"""Small models, and the pieces of training scripts that the cases share."""

from torch import nn

from tests.models import VOCABULARY, features
from tests.oracle import loss_of, sgd


class Net(nn.Module):
    """Widths that three ranks cannot share evenly."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 32), nn.Linear(32, 50), nn.Linear(50, 8)])

    def hidden(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

    def forward(self, x):
        return self.hidden(x).square().mean()


class TiedLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16)
        self.lm_head = nn.Linear(16, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=0.3)
        self.lm_head.weight = self.embed.weight

    def forward(self, input_ids, labels=None):
        hidden = self.mix(self.embed(input_ids)).tanh()
        logits = self.lm_head(hidden)
        loss = (
            None
            if labels is None
            else nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        )
        return dict(loss=loss, logits=logits, hidden=hidden)


def loop(batches=features, optimizer=sgd, steps=3, before=None, after_backward=None):
    """The ordinary loop. `before` and `after_backward` take `(module, step)`; the latter's result is compared."""

    def script(model, module, rank):
        stepper, seen = optimizer(list(module.parameters())), []
        for step in range(steps):
            if before:
                before(module, step)
            loss = loss_of(model(**batches(step, rank)))
            loss.backward()
            seen.append(loss.detach())
            if after_backward:
                seen.append(after_backward(module, step))
            stepper.step()
            stepper.zero_grad()
        return seen

    return script
