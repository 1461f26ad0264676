"""Replaces a file so that, whenever the process or the machine stops, the old or the new one is whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .._kernel.errors import CheckpointError


def _existing(target: Path) -> os.stat_result | None:
    try:
        status = target.stat()
    except FileNotFoundError:
        target.parent.stat()  # so that the error names the missing folder, not a temporary file
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError("it is no regular file. Write the result of to_bytes() to it yourself.")
    # Replacing a file needs only the folder's permission, so the system would not refuse.
    if not status.st_mode & stat.S_IWUSR:
        raise PermissionError(errno.EACCES, "it is read-only. Make it writable, or choose another path")
    return status


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")


def _flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            # Network file systems and some others do not have it.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        _flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def _keep_owners(path: Path, old: os.stat_result) -> None:
    """Give a file the old one's group and owner, as far as the system lets this process."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        # Only some users may, a container may have no such id, and Windows has no chown.
        with contextlib.suppress(OSError, AttributeError):
            os.chown(path, owner, group)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[tuple[Path, int]]:
    """Yield a free name beside the target and the mode to create it with. Then sync and rename it."""
    target = Path(os.path.realpath(path))
    old = _existing(target)
    temporary = _temporary_beside(target)
    try:
        yield temporary, 0o666 if old is None else 0o600
        _sync(temporary, os.O_RDWR)
        if old is not None:
            _keep_owners(temporary, old)
            with contextlib.suppress(PermissionError):  # a file system without modes
                temporary.chmod(stat.S_IMODE(old.st_mode))
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    with contextlib.suppress(OSError):  # not every system can sync a folder, and the save has happened
        _sync(target.parent, os.O_RDONLY)


def _create(path: Path, mode: int) -> IO[bytes]:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


@contextlib.contextmanager
def new_path(path: Path) -> Iterator[Path]:
    """Yield the path of an empty file that takes the place of `path` if the block succeeds."""
    with _replacing(path) as (temporary, mode):
        _create(temporary, mode).close()
        yield temporary


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield an empty file that takes the place of `path` if the block succeeds.

    On Linux it has no name until it is whole, so that a killed process leaves no partial file.
    """
    with _replacing(path) as (temporary, mode):
        try:
            nameless = os.open(temporary.parent, os.O_TMPFILE | os.O_RDWR, mode)
        except (AttributeError, OSError):
            nameless = None
        with _create(temporary, mode) if nameless is None else open(nameless, "r+b") as file:
            yield file
            if nameless is not None:
                _give_name(file, temporary, mode)


def _give_name(file: IO[bytes], path: Path, mode: int) -> None:
    file.flush()
    os.fsync(file.fileno())
    try:
        # The absolute path overrides src_dir_fd, without which Python would not follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # no /proc
        file.seek(0)
        with _create(path, mode) as named:
            shutil.copyfileobj(file, named)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder for files, which becomes `path` if the block succeeds and nothing is there."""
    temporary = _temporary_beside(path)
    temporary.mkdir()
    try:
        yield temporary
        for file in temporary.iterdir():
            _sync(file, os.O_RDWR)
        temporary.rename(path)  # this replaces at most an empty folder
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
