"""A newcomer's path: installing the package, and the demo."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

TRAINS = """
import copy, sys, torch, autopar
assert autopar.__file__.startswith(sys.argv[1]), autopar.__file__
plain = torch.nn.Linear(3, 1)
model = autopar.compile(copy.deepcopy(plain), autopar.Strategy(zero=3))
for each in (plain, model):
    each(torch.ones(2, 3)).sum().backward()
    torch.optim.SGD(each.parameters(), 0.1).step()
with autopar.unsharded(model):
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
assert "transformers" not in sys.modules
"""


def run(*command, cwd, status=0, **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.returncode == status, done.stdout
    return done.stdout


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_is_complete_and_trains(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "autopar", source / "autopar", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Test", cwd=source)
        requirement = f"git+{source.as_uri()}"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement, cwd=tmp_path)

    # An editable install would otherwise supply whatever this one lacks.
    assert files_of(site / "autopar") == files_of(source / "autopar")
    assert (site / "bin" / "autopar").exists()
    run(sys.executable, "-c", TRAINS, site, cwd=tmp_path, PYTHONPATH=str(site))


@pytest.mark.slow
def test_offline_the_demo_offers_a_small_model_which_learns_and_writes(tmp_path):
    demo = (sys.executable, ROOT / "examples" / "demo.py")
    offline = dict(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "cache"), PYTHONPATH=str(ROOT))
    said = run(*demo, cwd=tmp_path, status=1, **offline)
    assert "offline" in said and "--tiny" in said and "Traceback" not in said

    said = run(*demo, "--tiny", "--steps", "10", cwd=tmp_path, **offline)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", said).groups())
    assert after < before - 1
    assert "MiB with DDP" in said and 'The "for" statement' in said
    assert (tmp_path / "demo-model" / "model.safetensors").exists()
