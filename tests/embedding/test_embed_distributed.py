"""Two gloo processes on loopback equal one process on the whole batch."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "distributed.py")


def run_on_two_processes(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    subprocess.run([*torchrun, *address, *arguments], env=environment, check=True, timeout=240)


@pytest.mark.needs("torch", "jax", "tensorflow")
def test_fully_shard_equals_one_process():
    run_on_two_processes(Path(__file__).with_name("sharded_training.py"))


@pytest.mark.needs("torch", "jax")
def test_the_data_parallel_example_equals_one_process(tmp_path, monkeypatch):
    run_on_two_processes(EXAMPLE, tmp_path / "two.npz")
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "one.npz")])
    runpy.run_path(EXAMPLE, run_name="__main__")
    with np.load(tmp_path / "one.npz") as one, np.load(tmp_path / "two.npz") as two:
        assert np.abs(one["gain"] - 1).max() > 0.05
        for name in ("weight", "gain"):
            np.testing.assert_allclose(two[name], one[name], atol=1e-4)
