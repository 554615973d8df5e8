"""Torch and other libraries need not lie in the interpreter's own site-packages."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

SCRIPT = """
import copy, sysconfig, warnings, torch, transformers, autopar
assert not torch.__file__.startswith(sysconfig.get_path("purelib"))
warnings.simplefilter("error", autopar.OpaqueWarning)
sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
ids = torch.ones(2, 3, dtype=torch.long)
for plain, x in (
    (torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3))), torch.ones(1, 2)),
    (transformers.LlamaModel(transformers.LlamaConfig(**sizes)), ids),
):
    torch.testing.assert_close(autopar.compile(copy.deepcopy(plain), dict(zero=3))(x)[0], plain(x)[0])
"""


@pytest.mark.slow
def test_libraries_on_pythonpath_are_not_taken_for_the_model(tmp_path):
    venv.create(tmp_path / "empty", symlinks=True)
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    subprocess.run([tmp_path / "empty/bin/python", "-c", SCRIPT], check=True, env=os.environ | {"PYTHONPATH": path})
