"""Ranks find an address at which they reach each other, or say at once which one they tried."""

import contextlib
import ctypes
import os
import secrets
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.distributed.control import links
from autopar.distributed.control.address import own_address
from autopar.distributed.control.plane import ControlPlane
from tests import oracle
from tests.ranks import context, free_port

CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x04000000
FIRST, SECOND = "10.213.0.1", "10.213.0.2"
QUICKLY = 30  # seconds, against a timeout of 600


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def machines():
    """Two network namespaces, joined by a cable and to nothing else."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"autopar-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("may not make network namespaces")
            stack.callback(ip, "netns", "delete", name)
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, (FIRST, SECOND)):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def _main(pipe, machine, variables, function, args):
    for name in ("GLOO_SOCKET_IFNAME", "MASTER_ADDR"):
        os.environ.pop(name, None)
    os.environ.update(variables)
    if machine:
        libc = ctypes.CDLL(None)
        with open(f"/var/run/netns/{machine}") as namespace:
            assert libc.setns(namespace.fileno(), CLONE_NEWNET) == libc.unshare(CLONE_NEWUTS) == 0
        socket.sethostname("localhost")
    try:
        pipe.send(function(int(variables["RANK"]), *args))
    except autopar.Error as error:
        pipe.send(error)
    pipe.poll(None)


def launch(places, function, *args, **shared):
    """Run a rank for each pair of a machine and its name for the store's. Returns their results or errors."""
    shared |= {"WORLD_SIZE": str(len(places)), "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        pipes = []
        for rank, (machine, master) in enumerate(places):
            ours, theirs = context.Pipe()
            variables = shared | {"RANK": str(rank), "MASTER_ADDR": master}
            process = context.Process(target=_main, args=(theirs, machine, variables, function, args))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        deadline = time.monotonic() + QUICKLY
        assert all(pipe.poll(max(deadline - time.monotonic(), 0)) for pipe in pipes), "a rank hangs"
        return [pipe.recv() for pipe in pipes]


class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def _train(rank, start=None):
    def batches(step, rank):
        return {"x": torch.full((2, 4), step + rank / 2)}

    size = int(os.environ["WORLD_SIZE"])
    if start == "url":
        url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        autopar.comm.init_distributed(init_method=url, device="cpu")
    elif start == "script":  # as with NCCL, the script's own group has connected nothing yet
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
        dist.init_process_group("gloo")
        del os.environ["TORCH_GLOO_LAZY_INIT"]
    oracle.assert_equals_plain(rank, size, lambda: Model(4, 4), batches, [dict(zero=3)])
    if start != "script":
        dist.all_reduce(total := torch.ones(()))
        assert total == size
    return own_address()


@pytest.mark.parametrize(
    ("master", "start"), [(FIRST, None), ("localhost", None), ("localhost", "url"), ("localhost", "script")]
)
def test_machines_whose_names_resolve_to_loopback_train_together(machines, master, start):
    places = [(machines[0], master), (machines[0], master), (machines[1], FIRST)]
    assert launch(places, _train, start) == [FIRST, FIRST, SECOND]


def test_ranks_on_one_machine_stay_on_loopback(machines):
    assert launch([(machines[0], "localhost")] * 2, _train) == ["127.0.0.1"] * 2


@pytest.mark.parametrize("start", [None, "script"])
def test_an_address_that_the_others_cannot_reach_is_named_at_once_on_every_rank(machines, start):
    places = [(machines[0], FIRST), (machines[1], FIRST), (machines[1], FIRST)]
    for error in launch(places, _train, start, GLOO_SOCKET_IFNAME="lo"):
        assert isinstance(error, autopar.RankError if start else autopar.LaunchError)
        assert "dialled rank 0 at 127.0.0.1, port" in str(error) and "set GLOO_SOCKET_IFNAME" in str(error)


def _advertise_a_closed_port(rank):
    if rank == 0:
        mock.patch.object(socket.socket, "listen").start()
        mock.patch.object(socket.socket, "accept", side_effect=BlockingIOError).start()
    autopar.comm.init_distributed(device="cpu")


def test_a_refused_connection_is_named_at_once_on_both_ends():
    for error in launch([(None, "127.0.0.1")] * 2, _advertise_a_closed_port, GLOO_SOCKET_IFNAME="lo"):
        assert isinstance(error, autopar.LaunchError)
        assert "rank 1 dialled rank 0 at 127.0.0.1, port" in str(error) and "refused" in str(error)


def test_an_unknown_interface_is_refused_with_those_that_exist(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(autopar.LaunchError, match=r"nosuch0 names no interface.*\blo\b"):
        own_address()


@pytest.mark.parametrize("words", [b"", b"GET /", b"\xff" * 100])
def test_strangers_at_the_port_delay_nobody(monkeypatch, words):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, create_server = dist.HashStore(), socket.create_server
    with contextlib.ExitStack() as strangers, ThreadPoolExecutor(2) as pool:

        def crowded(*args, **kwargs):
            server = create_server(*args, **kwargs)
            for _ in range(links._MOST_STRANGERS + 10):
                strangers.enter_context(socket.create_connection(server.getsockname())).sendall(words)
            return server

        def meet(rank):
            with contextlib.closing(ControlPlane(4, (store, rank, 2))) as control:
                return control.all_gather_object("ranks", rank)

        monkeypatch.setattr(socket, "create_server", crowded)
        assert list(pool.map(meet, range(2))) == [[0, 1], [0, 1]]
