"""The parent's end of a worker: starting it, calling it, and seeing it gone."""

import collections
import functools
import itertools
import json
import os
import select
import signal
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from .._worker import codec
from .._worker.errors import WorkerError, WorkerTimeoutError, rebuild
from . import environment
from .process import Process

CLOSED = "this isolated model is closed. Use it, and save it, inside its `with` block."
_FORKED = "an isolated model cannot be used in a forked process. Call isolate() in that process."

# How often to check that a silent worker lives. Its pipes do not tell, since its children may hold them open.
_POLL_SECONDS = 0.2

_living: "weakref.WeakSet[Worker]" = weakref.WeakSet()
_seeds: Iterator[int] | None = None


def seed_workers(value: int) -> None:
    """Seed the running workers with their next call, and those that start later with `next_seed`."""
    global _seeds
    _seeds = itertools.count(value)
    for worker in list(_living):
        worker.seed = value


def next_seed() -> int | None:
    """Return a new worker's seed. Each has its own, so that two calls of a factory differ."""
    return None if _seeds is None else next(_seeds) % 2**32


class Ref:
    """Names an object in the worker, which drops it when this is dropped."""

    __slots__ = ("key", "worker")

    def __init__(self, worker: "Worker") -> None:
        self.worker: Worker | None = worker
        self.key = next(worker.numbers)

    def disown(self) -> None:
        """Note that the worker has dropped the object by itself."""
        self.worker = None

    def __del__(self) -> None:
        if self.worker is not None:
            self.worker.free(self.key)


class Worker:
    """A running worker. Calls from several threads take turns.

    Attributes:
        timeout: The seconds that one call may take, or None.
        seed: A seed to send with the next call, or None.
        has_model: Whether a factory has returned, so that there are weights to lose.
    """

    def __init__(self, python: str, timeout: float | None, env: Mapping[str, str]) -> None:
        self.python = python
        self.timeout = timeout
        self.seed: int | None = None
        self.has_model = False
        self.numbers = itertools.count(1)
        self._freed: collections.deque[int] = collections.deque()
        self._lock = threading.Lock()
        self._received = bytearray()
        self._deadline: float | None = None
        self._closed = False
        # This makes the error that a call raises once the worker has ended.
        self._error = functools.partial(WorkerError, CLOSED)
        try:
            self._process = Process(python, env)
        except OSError as error:
            raise WorkerError(environment.cannot_start(python, error)) from None
        self.pid = self._process.popen.pid
        self._finalizer = weakref.finalize(self, self._process.end)
        _living.add(self)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._process.replies, select.POLLIN)
        self._writable.register(self._process.requests, select.POLLOUT)
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def _greet(self) -> None:
        self._start_clock()
        try:
            survey = self._receive(0)
        except WorkerTimeoutError:
            raise
        except WorkerError as error:
            advice = environment.no_greeting(self.python)
            raise WorkerError(f"{error}\n{advice}", error.status, error.output) from None
        if objection := environment.objection(self.python, survey):
            raise WorkerError(objection)
        self._send(b"\n")
        self._process.busy = False

    @property
    def ended(self) -> bool:
        return self._closed or not self._finalizer.alive

    def call(self, method: str, /, **arguments: Any) -> Any:
        """Run a method of `Models` in the worker, and return its result."""
        process = self._process
        with self._lock:
            if self.ended:
                raise self._error()
            try:
                self._start_clock()
                if process.busy:
                    # An interrupted call may still be using the memory. Wait for it, and skip its reply.
                    self._exchange(None, "{}")
                    self._start_clock()
                error, results = self._exchange(method, codec.encode(arguments, process.memory))
                results = codec.decode(results, process.memory)
            except KeyboardInterrupt:
                if process.busy and not self.ended:
                    process.signal(signal.SIGINT)
                raise
            except OSError as failure:
                if isinstance(failure, WorkerError):
                    raise
                raise WorkerError(f"cannot pass arrays through shared memory: {failure}") from failure
        process.output.drain()
        self._send_freed()
        if error is not None:
            raise rebuild(error)
        return results.get("result", results)

    def _notices(self) -> str:
        """Return, as JSON, what goes along with the next call: freed objects and a new seed."""
        notices: dict[str, Any] = {}
        if self._freed:
            notices["freed"] = [self._freed.popleft() for _ in range(len(self._freed))]
        if self.seed is not None:
            notices["seed"], self.seed = self.seed, None
        return json.dumps(notices) if notices else "{}"

    def _exchange(self, method: str | None, arguments: str) -> Any:
        number = next(self.numbers)
        self._process.busy = True
        name = f'"{method}"' if method else "null"
        # The first newline ends whatever an interrupted write has left in the pipe.
        start = "" if method else "\n"
        self._send(f"{start}{number} [{self._notices()},{name},{arguments}]\n".encode())
        reply = self._receive(number)
        self._process.busy = False
        return reply

    def free(self, key: int) -> None:
        """Have the worker drop an object. The garbage collector calls this, so it never waits."""
        self._freed.append(key)
        self._send_freed()

    def _send_freed(self) -> None:
        if self._freed and self._lock.acquire(blocking=False):
            try:
                while self._freed and not self.ended:
                    key = self._freed.popleft()
                    try:  # A pipe takes a write this short whole or not at all.
                        os.write(self._process.requests, b'\n- [{"freed":[%d]},null,{}]\n' % key)
                    except OSError:  # The pipe is full or broken, and the next call deals with it.
                        self._freed.append(key)
                        break
            finally:
                self._lock.release()

    def _start_clock(self) -> None:
        self._deadline = None if self.timeout is None else time.monotonic() + self.timeout

    def _wait(self, poll: "select.poll") -> None:
        while True:
            left = _POLL_SECONDS if self._deadline is None else self._deadline - time.monotonic()
            if poll.poll(1000 * min(max(left, 0), _POLL_SECONDS)):
                return
            if self._process.popen.poll() is not None:
                self._fail()
            if left <= 0:
                self._fail(timed_out=True)

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._process.requests, rest) :]
            except BlockingIOError:
                self._wait(self._writable)
            except BrokenPipeError:
                self._fail()

    def _receive(self, number: int) -> Any:
        start = b"%d " % number
        while True:
            self._wait(self._readable)
            data = os.read(self._process.replies, 1 << 16)
            if not data:
                self._fail()
            self._received += data
            if b"\n" in data:
                *lines, self._received = self._received.split(b"\n")
                for line in lines:
                    if line.startswith(start):
                        return json.loads(line[len(start) :].decode())

    def _fail(self, timed_out: bool = False) -> NoReturn:
        """End the worker, and raise the error that every later call raises too."""
        was_closed = self._closed
        # Only a worker that has timed out is killed at once. Any other gets time to set its exit status.
        self._process.busy = timed_out
        self._finalizer()
        if not was_closed:
            status, output = self._process.popen.returncode, self._process.output.tail
            kind: type[WorkerError] = WorkerTimeoutError if timed_out else WorkerError
            message = self._describe_end(status, output, timed_out=timed_out)
            self._error = functools.partial(kind, message, status, output)
        raise self._error()

    def _describe_end(self, status: int, output: str, *, timed_out: bool) -> str:
        message = f"the worker ({self.python}) "
        if timed_out:
            message += f"gave no answer within its timeout of {self.timeout:g} s, and "
        message += f"{_ending(status)}. "
        if self.has_model:
            message += "Its weights are lost: isolate the model again and load a checkpoint. "
        if output.strip():
            return f"{message}Its last output:\n{output.rstrip()}"
        return f"{message}It printed nothing."

    def close(self) -> None:
        """End the worker. A call that waits for it, in another thread or under a signal handler, fails."""
        self._closed = True
        if self._process.busy and self._finalizer.alive:
            self._process.signal(signal.SIGKILL)
        if self._lock.acquire(timeout=1):
            try:
                self._finalizer()
            finally:
                self._lock.release()

    def abandon(self) -> None:
        """In a forked child: let go of the worker, which stays the parent's and must end with it."""
        self._lock = threading.Lock()
        self._error = functools.partial(WorkerError, _FORKED)
        self._finalizer.detach()
        self._process.release()


def _ending(status: int) -> str:
    if status >= 0:
        return f"ended with exit status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, 'a signal')} (exit status {status})"


def _after_fork() -> None:
    for worker in list(_living):
        worker.abandon()


if hasattr(os, "register_at_fork"):  # Windows has no fork, and must get as far as the error in `isolate`.
    os.register_at_fork(after_in_child=_after_fork)
