"""Running chunks of work on several threads, in order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from ...kernels import BACKENDS, BackendUnavailableError, choose_backend
from ...kernels.backend import Backend
from ...kernels.cpu_choice import cpu_backend
from ...kernels.numbers import Array
from ..base.errors import Message, WeightpressError, check_choice
from ..disk.reader import InputFile, Reader

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Called on the caller's thread with the bytes done and in all. To cancel, raise from it."""

_TICK_SECONDS = 0.1


class Task(NamedTuple):
    size: int
    run: Callable[[Worker], object]


class _AbandonedError(Exception):
    """Another thread failed, or the caller cancelled."""


class _Scan:
    def __init__(self, chunks: Sequence[range]) -> None:
        self.pending = enumerate(chunks)
        self.results: list[Any] = [None] * len(chunks)
        self.missing = len(chunks)
        self.value: Any = None
        self.done = False


class Worker(Reader):
    """What a task works with: its thread's buffers, the backend, and the other threads."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool

    @property
    def backend(self) -> Backend:
        return self._pool.backend

    def attempt(self, work: Callable[[Any], T], argument: object) -> T:
        """Work that may be done twice: if it fills the GPU, the job goes on with the CPU."""
        backend = self.backend
        try:
            with self.borrowing():
                return work(argument)
        except Exception as error:
            if not backend.is_full(error):
                raise
        self._pool.leave_gpu()
        with self.borrowing():
            return work(argument)

    def _buffer(self, count: int) -> Array:
        return self.backend.buffer(count)

    def scan(
        self,
        key: Hashable,
        chunks: Callable[[], Sequence[range]],
        measure: Callable[[range], Any],
        combine: Callable[[list[Any]], T],
    ) -> T:
        """A pass over a whole layer, made once; every thread that needs it takes a share."""
        pool = self._pool
        with pool.changed:
            scan = pool.scans.get(key) or pool.scans.setdefault(key, _Scan(chunks()))
        while (item := pool.take(scan.pending)) is not None:
            scan.results[item[0]] = self.attempt(measure, item[1])
            with pool.changed:
                scan.missing -= 1
                if not scan.missing:
                    scan.value, scan.done, scan.results = combine(scan.results), True, []
                    pool.changed.notify_all()
        with pool.changed:
            pool.changed.wait_for(lambda: scan.done or pool.failure is not None)
        if not scan.done:
            raise _AbandonedError
        value: T = scan.value
        return value


class Pool:
    """The threads of one job. They take tasks in order, so the disk sees nearly one stream."""

    def __init__(
        self,
        backend: str,
        total: int = 0,
        progress: Progress | None = None,
        searching: bool = False,
    ) -> None:
        check_choice("backend", backend, ["auto", *BACKENDS])
        try:
            self.backend, failures = choose_backend(backend, searching)
        except BackendUnavailableError as error:
            remedy = "Install it, or choose another with {backend}."
            raise WeightpressError(f"{error}.", remedy) from error
        self.notes = [Message(f"{reason}, so {self.backend.name} ran.") for reason in failures]
        self._automatic = backend == "auto"
        self.changed = threading.Condition()
        self.scans: dict[Hashable, _Scan] = {}
        self.failure: BaseException | None = None
        self.opened: set[InputFile] = set()
        self._total, self._done, self._progress = total, 0, progress

    def run(self, tasks: Iterable[Task]) -> None:
        pending = iter(tasks)
        threads: list[threading.Thread] = []
        try:
            self.tick()
            for _ in range(self.backend.threads):
                thread = threading.Thread(target=self._work, args=(pending,), name="weightpress")
                threads.append(thread)
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TICK_SECONDS)
                    self.tick()
        except BaseException as error:  # Ctrl-C and ComfyUI's Cancel are no Exception.
            self._fail(error)
            raise
        finally:
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if self.failure is not None:
            raise self.failure

    def check_unchanged(self) -> None:
        """Every file that was read, a LoRA's too."""
        for file in self.opened:
            file.check_unchanged()

    def leave_gpu(self) -> None:
        with self.changed:
            if self.backend.device == "cpu":
                return
            if not self._automatic:
                raise WeightpressError("The GPU's memory is full.", "Set {backend} to auto.")
            self.backend = cpu_backend()
            self.notes.append(
                Message("The GPU's memory was full, so the CPU went on.", advice=True)
            )

    def skip(self, size: int) -> None:
        self._done += size

    def tick(self) -> None:
        if self._progress is not None:
            self._progress(self._done, self._total)

    def take(self, pending: Iterator[T]) -> T | None:
        with self.changed:
            if self.failure is not None:
                raise _AbandonedError
            return next(pending, None)

    def _work(self, pending: Iterator[Task]) -> None:
        try:
            with closing(Worker(self)) as worker, self.backend.on_thread():
                while (task := self.take(pending)) is not None:
                    worker.attempt(task.run, worker)
                    with self.changed:
                        self._done += task.size
                self.opened.update(worker.opened)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()
