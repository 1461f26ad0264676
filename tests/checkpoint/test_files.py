"""Saving over a file: kills, full disks, permissions and links."""

import errno
import fcntl
import os
import random
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
from support.checkpoints import holding, small, values

import crossgrad as cg

# Forks a saver for each line it reads, which spares fifty imports. The saver's first save is timed, so that
# the kill lands in one of the next ones on a disk of any speed.
KILLER = """
import itertools, os, signal, sys, time
import numpy as np, crossgrad as cg

model = cg.wrap(lambda p, x: x, framework="numpy", params={n: np.zeros(50_000, "f") for n in "abcd"})
model.to_disk(sys.argv[1])
for line in sys.stdin:
    first, delay = line.split()
    saved, tell = os.pipe()
    start = time.perf_counter()
    child = os.fork()
    if child == 0:
        for count in itertools.count(int(first)):
            model.set_params({name: np.full(50_000, count, "f") for name in "abcd"})
            model.to_disk(sys.argv[1])
            os.write(tell, b".")
    os.close(tell)
    os.read(saved, 1)
    time.sleep(float(delay) * (time.perf_counter() - start))
    os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os.close(saved)
"""


def test_fifty_kills_always_leave_a_file_that_loads(tmp_path):
    path, rng = tmp_path / "model", random.Random(0)
    model = holding({name: np.ones(50_000, "f") for name in "abcd"})
    command = [sys.executable, "-c", KILLER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for turn in range(1, 51):
            first = turn * 100_000
            print(first, rng.uniform(0, 2), file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "-9\n"
            (count,) = np.unique(list(model.from_disk(path).get_params().values()))
            assert count >= first, "a finished save was lost"


def run(script, *args):
    prelude = "import sys, numpy as np, crossgrad as cg\n"
    done = subprocess.run([sys.executable, "-c", prelude + script, *args], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


# A limit on file size fails a write half way, as a full disk does.
LIMITED = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
"""


@pytest.mark.parametrize("prelude", ["", "import os; del os.O_TMPFILE"])
def test_a_full_disk_leaves_the_older_file_and_no_other(prelude, tmp_path):
    small(1).to_disk(tmp_path / "model")
    script = """
try:
    cg.Linear(1000, n_in=1000).initialize().to_disk(sys.argv[1])
except OSError as error:
    print(isinstance(error, cg.CrossgradError), error.errno, sys.argv[1] in str(error))
"""
    prelude = prelude if hasattr(os, "O_TMPFILE") else ""
    assert run(prelude + LIMITED + script, tmp_path / "model") == f"True {errno.EFBIG} True\n"
    assert os.listdir(tmp_path) == ["model"]
    assert values(small(2).from_disk(tmp_path / "model")) == values(small(1))


def test_a_large_model_loads_with_no_room_for_temporary_files(tmp_path):
    model = cg.Linear(2000, n_in=2000).initialize()
    model.to_disk(tmp_path / "model")
    script = (
        "print(cg.Linear(2000, n_in=2000).initialize().from_disk(sys.argv[1]).get_params()['weight'].sum())"
    )
    assert run(LIMITED + script, tmp_path / "model").strip() == str(model.get_params()["weight"].sum())


def test_saving_from_an_exit_handler(tmp_path):
    run(
        "import atexit; atexit.register(cg.Linear(999, n_in=999).initialize().to_disk, sys.argv[1])",
        tmp_path / "m",
    )
    assert cg.Linear(999, n_in=999).initialize().from_disk(tmp_path / "m").get_params()["weight"].any()


def test_the_file_is_synced_before_it_is_renamed_and_the_folder_after(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        events.append("folder" if stat.S_ISDIR(status.st_mode) else status.st_size)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    small(1).to_disk(tmp_path / "model")
    assert events[-3:] == [(tmp_path / "model").stat().st_size, "rename", "folder"]


def as_on_macos(monkeypatch, full_sync):
    """Linux has no F_FULLFSYNC, so `full_sync` gets the descriptor in its place."""
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: {51: full_sync}[command](descriptor))


def test_macos_empties_the_drives_cache_before_the_rename_and_after(tmp_path, monkeypatch):
    model, events, replace = small(1), [], os.replace
    as_on_macos(monkeypatch, lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    model.to_disk(tmp_path / "model")
    assert events == [(tmp_path / "model").stat().st_ino, "rename", tmp_path.stat().st_ino]


def test_macos_saves_without_a_full_sync_and_not_after_a_failed_one(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(number, os.strerror(number))

    first, second = small(1), small(2)
    as_on_macos(monkeypatch, refuse)
    number = errno.ENOTSUP
    first.to_disk(tmp_path / "model")
    number = errno.EIO
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        second.to_disk(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == first.to_bytes()


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    small(1).to_disk(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == small(1).to_bytes()


@pytest.fixture(params=["crossgrad", pytest.param("native", marks=pytest.mark.needs("torch"))])
def save(request):
    model = holding({"w": np.ones(2, "f")}, "numpy" if request.param == "crossgrad" else "torch")
    return lambda path: model.to_disk(path, format=request.param)


def test_permissions_are_kept_or_follow_the_umask(save, tmp_path):
    (tmp_path / "ordinary").touch()
    save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    (tmp_path / "model").chmod(0o640)
    save(str(tmp_path / "model"))
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == 0o640


def test_a_symbolic_link_is_followed(save, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "latest").symlink_to("runs/model")
    for _ in range(2):  # dangling, then not
        save(tmp_path / "latest")
        assert (tmp_path / "latest").is_symlink()
        assert os.listdir(tmp_path / "runs") == ["model"]


@pytest.mark.parametrize("name", ["m" * 255, "\N{SLIGHTLY SMILING FACE}" * 63])
def test_the_longest_names(save, name, tmp_path):
    save(tmp_path / name)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("call", ["to_disk", "from_disk"])
@pytest.mark.parametrize(("name", "builtin"), [("no/model", FileNotFoundError), ("", IsADirectoryError)])
def test_an_os_error_is_both_kinds_and_names_the_path(call, name, builtin, tmp_path):
    with pytest.raises(builtin, match=tmp_path.name) as raised:
        getattr(small(1), call)(tmp_path / name)
    assert isinstance(raised.value, cg.CrossgradError)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("call", ["to_disk", "from_disk"])
def test_a_pipe_is_neither_replaced_nor_waited_for(call, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(cg.CheckpointError, match="no regular file"):
        getattr(small(1), call)(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_file_that_is_rewritten_during_a_load_changes_nothing(tmp_path):
    path = tmp_path / "model"

    def make(seed):
        def rewrite(native, data, device):
            path.write_bytes(path.read_bytes()[:-4] + bytes(4))
            os.utime(path, (0, time.time() + 5))
            return native

        first = holding(None, serialize=lambda native: b"", deserialize=rewrite)
        return cg.chain(first, holding({"w": np.full(10_000, seed, "f")}))

    make(1).to_disk(path)
    model = make(2)
    with pytest.raises(cg.CheckpointError, match="while it was being read"):
        model.from_disk(path)
    assert values(model) == values(make(2))


def test_wrong_arguments(tmp_path):
    model = small(1)
    for call, message in [
        (lambda: model.from_bytes("model.safetensors"), "use from_disk"),
        (lambda: model.from_disk(model.to_bytes()), "from_bytes"),
        (lambda: model.to_disk(None), "a path is"),
        (lambda: model.to_disk(tmp_path / "m", format="pickle"), "'crossgrad' or 'native'"),
        (lambda: model.to_disk(tmp_path / "m", format="native"), "chain has no native format"),
        (
            lambda: model.layers[0].to_disk(tmp_path / "m", format="native", optimizer=cg.Adam()),
            "no optimizer",
        ),
    ]:
        with pytest.raises(cg.CrossgradError, match=message):
            call()
    assert os.listdir(tmp_path) == []


def test_a_read_only_file_is_not_replaced(save, tmp_path):
    (tmp_path / "best").write_bytes(b"precious")
    (tmp_path / "best").chmod(0o444)
    (tmp_path / "link").symlink_to("best")
    for name in ("best", "link"):
        with pytest.raises(PermissionError, match="read-only") as raised:
            save(tmp_path / name)
        assert isinstance(raised.value, cg.CrossgradError)
    assert (tmp_path / "best").read_bytes() == b"precious"
    assert sorted(os.listdir(tmp_path)) == ["best", "link"]


def test_a_file_whose_owner_a_container_does_not_map_is_replaced(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))  # what Linux says of such an id

    small(1).to_disk(tmp_path / "model")
    monkeypatch.setattr(os, "chown", refuse)
    small(2).to_disk(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == small(2).to_bytes()
