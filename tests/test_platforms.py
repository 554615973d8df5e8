"""One process trains, plans, saves and loads without the names that only Linux or Unix has."""

import sys

import pytest

from tests.test_packaging import ROOT, run

SCRIPT = """
import copy, mmap, multiprocessing, os, select, selectors, signal, socket, sys, warnings
import psutil, torch, torch._dynamo  # each has its own code for other platforms

for name in [name for name in sys.modules if name.partition(".")[0] == "filelock"]:
    del sys.modules[name]
sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None, grp=None)
for module, prefixes in {
    os: ("pread", "pwrite", "readv", "writev", "sched_", "SCHED_", "sysconf", "fork", "posix_", "O_DIRECTORY"),
    select: ("poll", "POLL", "epoll", "EPOLL"),
    selectors: ("PollSelector", "EpollSelector"),
    mmap: ("MAP_", "MADV_", "PROT_"),
    socket: ("MSG_WAITALL", "MSG_DONTWAIT"),
    signal: ("SIGKILL", "SIGUSR", "SIGALRM", "SIGHUP", "setitimer", "pthread_"),
}.items():
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
del psutil.Process.cpu_affinity
selectors.DefaultSelector = selectors.SelectSelector
multiprocessing.get_all_start_methods = lambda: ["spawn"]

def open_no_folder(path, *args, real=os.open, **kwargs):
    if os.path.isdir(path):
        raise PermissionError(13, "Permission denied", str(path))
    return real(path, *args, **kwargs)

os.open = open_no_folder
sys.platform, platform = "other", sys.platform
import autopar
from autopar.distributed.control.plane import ControlPlane
from autopar.cost.calibrate import calibrate
sys.platform = platform

def step(model, optimizer):
    model(torch.ones(2, 3)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()

plain = torch.nn.Linear(3, 1)
autopar.plan(plain, {"zero": 3}, torch.ones(2, 3), 4, dump="plan")
assert os.path.exists("plan/index.html")
model, resumed = (autopar.compile(copy.deepcopy(plain), {"zero": 3}) for _ in range(2))
optimizers = {each: torch.optim.AdamW(each.parameters(), 0.1) for each in (plain, model, resumed)}
step(plain, optimizers[plain])
step(model, optimizers[model])
autopar.save("saved", model)
autopar.save("saved", model, optimizers[model], "extra", wait=False).result()
assert autopar.load("saved", resumed, optimizers[resumed]) == "extra"
step(plain, optimizers[plain])
step(resumed, optimizers[resumed])
autopar.export("exported", resumed)
autopar.load("exported", found := torch.nn.Linear(3, 1))
torch.testing.assert_close(found.state_dict(), plain.state_dict())
assert calibrate(torch.device("cpu"), ControlPlane(10)).memory > 0

from concurrent.futures import ThreadPoolExecutor
store = torch.distributed.HashStore()
with ThreadPoolExecutor(2) as pool:
    shared = pool.map(lambda rank: ControlPlane(30, (store, rank, 2)).all_gather_object("ranks", rank), range(2))
    assert list(shared) == [[0, 1], [0, 1]]

try:
    autopar.check(torch.nn.Linear(3, 1), {"zero": 3}, torch.ones(2, 3), 2, loss_fn=lambda output, _: output.sum())
except autopar.UsageError as error:
    print(error)
"""


@pytest.mark.slow
def test_one_process_needs_nothing_that_only_unix_has(tmp_path):
    said = run(sys.executable, "-c", SCRIPT, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert "autopar.check forks its ranks, which this platform cannot do" in said
