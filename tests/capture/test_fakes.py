"""What tracing makes and patches stays within the trace."""

import copy
import gc

import torch
from torch import nn
from torch.fx.experimental.sym_node import SymNode
from torch.multiprocessing.reductions import StorageWeakRef

from tests.capture.support import captured


class Copying(nn.Linear):
    def forward(self, x):
        scale = torch.tensor(2.0)  # the fake mode holds a weak reference to a literal's storage
        return super().forward(copy.deepcopy(x)) * scale


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if copy.deepcopy(x.shape[0]) > 4 else 1)


def test_a_deep_copy_in_forward_releases_no_storage_twice(monkeypatch):
    copied = []
    monkeypatch.setattr(StorageWeakRef, "__deepcopy__", lambda self, _: copied.append(self) or self, raising=False)
    found = captured(Copying(3, 3), torch.ones(2, 3))
    assert not copied
    assert not found.opaque


def test_deep_copies_that_share_memory_are_left_to_torch():
    class Sharing(nn.Linear):
        def forward(self, x):
            whole, row = copy.deepcopy((x, x[0]))
            row.zero_()
            return super().forward(whole)

    assert list(captured(Sharing(3, 3), torch.ones(2, 3)).opaque) == [""]


def test_a_branch_on_a_copied_size_is_guarded():
    found = captured(Branching(3, 3), torch.ones(2, 3), symbolic=True)
    assert found.shapes.sizes(((3, 3),)) is not None
    assert found.shapes.sizes(((5, 3),)) is None


def test_torch_and_the_collector_are_left_as_they_were():
    before = dict(vars(SymNode))
    captured(nn.Linear(3, 3), torch.ones(2, 3), symbolic=True)
    assert dict(vars(SymNode)) == before
    assert gc.isenabled()
