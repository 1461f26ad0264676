"""Nothing outlives its use: workers, their children, shared memory and residuals."""

import contextlib
import gc
import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import crossgrad as cg
from crossgrad_isolate import WorkerError, isolate

GUESTS = Path(__file__).parent / "guests"
X = np.ones((2, 2), np.float32)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:  # an orphan stays a zombie where nothing reaps it, as in a container
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def held_by(pid):
    """Return what a process has open."""
    held = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            held.append(os.readlink(link))
    return held


@pytest.fixture
def program():
    """Runs a parent in a process group of its own, as a shell does."""
    started = []

    def run(code):
        prelude = (
            "import os, signal, time, numpy as np\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
            "from crossgrad_isolate import isolate\n"
            "model, X = isolate('plain_guests:actor'), np.ones(3)\n"
        )
        command = [sys.executable, "-u", "-c", prelude + code]
        started.append(
            subprocess.Popen(command, cwd=GUESTS, stdout=subprocess.PIPE, text=True, process_group=0)
        )
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            process.kill()
        process.stdout.close()
        process.wait()


def read_until(process, start):
    return next(line for line in process.stdout if line.startswith(start)).split()[1:]


def test_closing_lets_the_worker_tidy_up_and_releases_everything(start, tmp_path):
    before = held_by("self")
    with start("plain_guests:tidy", kwargs={"marker": str(tmp_path / "tidied")}) as model:
        model.predict(X)
        assert sum("memfd:crossgrad" in name for name in held_by(model.pid)) >= 1
        assert not any(name.startswith("socket") for name in held_by(model.pid))
    assert is_gone(model.pid) and (tmp_path / "tidied").exists()
    eventually(lambda: set(held_by("self")) <= set(before) and len(held_by("self")) <= len(before))
    assert model.closed and "closed" in repr(model)
    model.close()
    for call in (lambda: model.predict(X), model.get_params, model.to_bytes):
        with pytest.raises(WorkerError, match="closed"):
            call()


def test_a_failed_start_leaves_nothing_behind(start, tmp_path):
    before = held_by("self")
    for options in ({"python": tmp_path / "absent"}, {}):
        with pytest.raises(cg.CrossgradError):
            start("plain_guests:failing", **options)
        eventually(lambda: set(held_by("self")) <= set(before))


def test_a_dropped_model_ends_its_worker(monkeypatch):
    monkeypatch.chdir(GUESTS)
    model = isolate("plain_guests:linear", kwargs={"n_out": 2})
    model.begin_update(X)[1](X)
    model.finish_update(cg.Adam())
    pid = model.pid
    del model
    gc.collect()
    assert is_gone(pid)


def test_a_parent_that_never_closes_takes_its_worker_along(program):
    parent = program("print('pid', model.pid)")
    (worker,) = read_until(parent, "pid")
    assert parent.wait(30) == 0 and is_gone(worker)


def test_nothing_outlives_a_parent_killed_with_sigkill(program):
    named_memory = set(os.listdir("/dev/shm"))
    parent = program(
        "helper = model.predict((X, 'start a child'))\n"
        "fork = os.fork()\n"  # as a data loader does
        "if fork == 0:\n"
        "    time.sleep(60)\n"
        "    os._exit(0)\n"
        "print('pids', model.pid, helper, fork)\n"
        "model.predict((X, 'sleep holding the lock', 60))\n"
    )
    worker, helper, fork = map(int, read_until(parent, "pids"))
    try:
        read_until(parent, "about to sleep")
        parent.kill()
        eventually(lambda: is_gone(worker) and is_gone(helper))
        eventually(lambda: not any("crossgrad-isolate" in name and "memfd" in name for name in held_by(fork)))
        assert set(os.listdir("/dev/shm")) <= named_memory
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_forked_child_is_refused_and_leaves_the_worker_alone(program):
    parent = program(
        "if os.fork() == 0:\n"
        "    try:\n"
        "        model.predict(X)\n"
        "    except Exception as error:\n"
        "        print('child', error)\n"
        "    raise SystemExit\n"
        "os.wait()\n"
        "print('parent', model.predict(X).sum())\n"
    )
    assert "forked" in read_until(parent, "child")
    assert read_until(parent, "parent") == ["6.0"]


def test_ctrl_c_stops_the_call_and_the_model_can_still_be_used(program):
    parent = program(
        "try:\n"
        "    model.predict((X, 'sleep', 600))\n"
        "except KeyboardInterrupt:\n"
        "    model.timeout = 30\n"
        "    print('after', model.predict(X).sum(), model.pid)\n"
        "model.predict((X, 'sleep holding the lock', 600))\n"
    )
    read_until(parent, "about to sleep")
    os.killpg(parent.pid, signal.SIGINT)
    total, worker = read_until(parent, "after")
    assert total == "6.0"
    read_until(parent, "about to sleep")
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.wait(30) == -signal.SIGINT and is_gone(worker)


def test_a_dropped_backprop_frees_its_residuals_without_another_call(remote, tmp_path):
    freed = tmp_path / "freed"
    model = remote("plain_guests:watched", marker=str(freed))
    backprop = model.begin_update(X)[1]
    model.get_params()
    assert not freed.exists()
    del backprop
    eventually(freed.exists)


def test_the_workers_memory_stays_flat(remote):
    model, batch = remote("plain_guests:linear", n_out=256, n_in=256), np.ones((256, 256), np.float32)

    def resident_after(rounds):
        for _ in range(rounds):  # each line would leak 256 KB or more
            model.begin_update(batch)
            model.copy()
            model.begin_update(batch)[1](batch)
            model.finish_update(cg.Adam())
        return int(Path(f"/proc/{model.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident_after(5)
    assert resident_after(60) - before < 2**23


def test_a_copy_closes_alone_and_ends_with_its_original(start):
    model = start("plain_guests:linear", kwargs={"n_out": 2, "n_in": 2})
    with model.copy() as first:
        second = first.copy()
    with pytest.raises(WorkerError, match="closed"):
        first.predict(X)
    np.testing.assert_array_equal(second.predict(X), model.predict(X))
    model.close()
    assert second.closed
