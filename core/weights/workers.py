"""The thread pool that runs a job's tasks, starting them in order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...kernels import BACKENDS, BackendUnavailableError, choose_backend, first_line
from ...kernels.backend import Backend, Decoder
from ...kernels.cpu_choice import cpu_backend
from ...kernels.numbers import Array
from ...kernels.plain import PLAIN
from ..base.errors import Message, WeightpressError, check_choice
from ..disk.digests import Digests
from ..disk.read_ahead import Claim, ReadAhead
from ..disk.reader import Extent, InputFile, Reader
from ..disk.tensors import Tensor

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Called on the caller's thread with the bytes done and the total. Raising cancels the job."""

_TICK_SECONDS = 0.1
_BATCH = 64
"""The most small tasks that a thread takes at once."""


class Task(NamedTuple):
    size: int
    run: Callable[[Worker], object]
    small: bool = False
    """Whether it spends most of its time in Python, so that more threads would not speed it up."""


def _batches(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    """Group small tasks that follow each other. Any other task is a batch of its own."""
    for small, group in groupby(tasks, attrgetter("small")):
        while batch := list(islice(group, _BATCH if small else 1)):
            yield batch


class KernelError(WeightpressError):
    """A backend gave wrong numbers, or could not run a kernel. Another backend may do the job."""

    def __init__(
        self, backend: Backend, fault: str, file: Path | None = None, tensor: str | None = None
    ) -> None:
        cause = f"the {backend.label} backend is faulty here: {fault}."
        super().__init__(cause, "Choose another with {backend}.", file, tensor)
        self.backend = backend.name


class _AbandonedError(Exception):
    """Another thread failed, or the caller cancelled."""


class _Scan:
    """The shared state of one ``Worker.scan``."""

    def __init__(self, chunks: Sequence[range]) -> None:
        self.pending = enumerate(chunks)
        self.results: list[Any] = [None] * len(chunks)
        self.missing = len(chunks)
        self.value: Any = None
        self.done = False


class Worker(Reader):
    """What a task works with: its thread's files and buffers, and the pool's backend."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self._decodes_plainly = False
        self._ahead: tuple[ReadAhead, Claim] | None = None

    @property
    def backend(self) -> Backend:
        return self._pool.backend

    @property
    def decoder(self) -> Decoder:
        return PLAIN if self._decodes_plainly else self.backend

    @contextmanager
    def decoding_plainly(self) -> Iterator[None]:
        """In this block, weights are decoded in plain numpy, and not by the backend."""
        before, self._decodes_plainly = self._decodes_plainly, True
        try:
            yield
        finally:
            self._decodes_plainly = before

    def run_claimed(self, ahead: ReadAhead, claim: Claim, task: Callable[[Worker], object]) -> None:
        """Run a task, whose reads come from the ring as far as that has the bytes."""
        self._ahead = ahead, claim
        try:
            task(self)
        finally:
            self._ahead = None
            ahead.release(claim)

    def read(self, file: InputFile, offset: int, count: int) -> Array:
        ahead = self._ahead
        if not (views := ahead and ahead[0].views(ahead[1], Extent(file, offset, count))):
            return super().read(file, offset, count)
        self.opened.add(file)
        if len(views) == 1 and self.backend.name == "numba":  # The others need their own buffers.
            return views[0]
        return np.concatenate(views, out=self.empty((count,)))

    def read_source(self, tensor: Tensor, start: int, stop: int) -> Array:
        """Read bytes of a tensor, and hash them for the output's origin."""
        data = tensor.read(start, stop, self)
        self._pool.digests.add(tensor, start, data, self)
        return data

    def attempt(self, work: Callable[[Any], T], argument: object) -> T:
        """Call ``work(argument)``. If the GPU runs out of memory, switch to the CPU and retry.

        ``work`` must therefore be safe to run twice.
        """
        backend = self.backend
        try:
            with self.borrowing():
                return work(argument)
        except (WeightpressError, _AbandonedError):
            raise
        except Exception as error:
            if not backend.is_full(error):
                if backend.device == "cpu" and backend.name != "triton":
                    raise
                # Triton compiles each kernel when it is first used, and that can fail in any way.
                raise KernelError(backend, first_line(error)) from error
        self._pool.leave_gpu()
        with self.borrowing():
            return work(argument)

    def _buffer(self, count: int) -> Array:
        return self.backend.buffer(count)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value once per job for each ``key``. Other threads wait for the result."""
        return self.scan(key, lambda: [range(1)], lambda _: compute(), lambda values: values[0])

    def scan(
        self,
        key: Hashable,
        chunks: Callable[[], Sequence[range]],
        measure: Callable[[range], Any],
        combine: Callable[[list[Any]], T],
    ) -> T:
        """Measure every chunk of a layer, and return the combined result.

        This is done once per job for each ``key``. All threads that ask for it share the chunks,
        and each waits for the result.
        """
        pool = self._pool
        with pool.changed:
            if key not in pool.scans:
                pool.scans[key] = _Scan(chunks())
            scan = pool.scans[key]
        while (item := pool.take(scan.pending)) is not None:
            index, rows = item
            scan.results[index] = self.attempt(measure, rows)
            with pool.changed:
                scan.missing -= 1
                if not scan.missing:
                    scan.value = combine(scan.results)
                    scan.done = True
                    scan.results = []
                    pool.changed.notify_all()
        with pool.changed:
            pool.changed.wait_for(lambda: scan.done or pool.failure is not None)
        if not scan.done:
            raise _AbandonedError
        value: T = scan.value
        return value


class Pool:
    """The threads of one job. They take tasks in order, so disk access is nearly sequential."""

    def __init__(
        self,
        backend: str,
        total: int = 0,
        progress: Progress | None = None,
        searching: bool = False,
        faults: Sequence[KernelError] = (),
    ) -> None:
        """``faults`` are those of the earlier attempts at this job, whose backends are avoided."""
        check_choice("backend", backend, ["auto", *BACKENDS])
        faulty = [fault.backend for fault in faults]
        try:
            self.backend, failures = choose_backend(backend, searching, faulty)
        except BackendUnavailableError as error:
            if faults:
                raise faults[-1] from None
            remedy = "Install it, or choose another with {backend}."
            raise WeightpressError(f"{error}.", remedy) from error
        self.notes = [Message(f"{reason}, so {self.backend.name} ran.") for reason in failures]
        again = f"The job was done again with {self.backend.name}, so the result is not affected."
        self.notes += [replace(fault.message, remedy=again) for fault in faults]
        self.digests = Digests()
        self._automatic = backend == "auto"
        self.changed = threading.Condition()
        self._turn = threading.Lock()
        self.scans: dict[Hashable, _Scan] = {}
        self.failure: BaseException | None = None
        self.opened: set[InputFile] = set()
        self._total = total
        self._done = 0
        self._progress = progress

    def run(self, tasks: Iterable[Task], most_threads: int | None = None) -> None:
        pending = _batches(tasks)
        count = min(self.backend.threads, most_threads or self.backend.threads)
        threads: list[threading.Thread] = []
        try:
            self.tick()
            for _ in range(count):
                thread = threading.Thread(target=self._work, args=(pending,), name="weightpress")
                threads.append(thread)
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TICK_SECONDS)
                    self.tick()
        except BaseException as error:  # Ctrl-C and ComfyUI's Cancel do not derive from Exception.
            self._fail(error)
            raise
        finally:
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if self.failure is not None:
            raise self.failure

    def check_unchanged(self) -> None:
        """Raise an error if any file that the tasks read, including a LoRA, has changed since."""
        for file in self.opened:
            file.check_unchanged()

    def digest_of(self, content: Iterable[Tensor]) -> str:
        """One digest of these tensors. Whatever no task has read of them yet is read now."""
        tensors = list(content)
        self.digests.track(tensors)

        def read(tensor: Tensor, start: int, stop: int, worker: Worker) -> None:
            worker.read_source(tensor, start, stop)

        if unread := list(self.digests.unread(tensors)):
            self.run(Task(0, partial(read, *piece)) for piece in unread)
        return self.digests.of(tensors)

    def leave_gpu(self) -> None:
        """Switch to the CPU because the GPU is full.

        Raises if the user chose the backend by name.
        """
        with self.changed:
            if self.backend.device == "cpu":
                return
            if not self._automatic:
                raise WeightpressError("The GPU's memory is full.", "Set {backend} to auto.")
            self.backend = cpu_backend()
            self.notes.append(
                Message("The GPU's memory was full, so the CPU went on.", is_note=True)
            )

    def skip(self, size: int) -> None:
        """Count ``size`` bytes as done without running a task."""
        with self.changed:
            self._done += size

    def tick(self) -> None:
        """Report the progress so far."""
        if self._progress is not None:
            self._progress(self._done, self._total)

    def take(self, pending: Iterator[T]) -> T | None:
        """The next item of an iterator that the threads share, or None at its end."""
        with self.changed:
            if self.failure is not None:
                raise _AbandonedError
            return next(pending, None)

    def _work(self, pending: Iterator[list[Task]]) -> None:
        try:
            with closing(Worker(self)) as worker, self.backend.on_thread():
                while batch := self._next_shared(pending, worker):
                    self._run_batch(batch, worker)
                self.opened.update(worker.opened)
        except BaseException as error:
            self._fail(error)

    def _next_shared(self, pending: Iterator[list[Task]], worker: Worker) -> list[Task] | None:
        """The next batch that is to run beside other threads, or None at the end.

        A long run of small tasks is done here first, while the other threads wait. If they shared
        it, they would pass the GIL around at every read, write and kernel, which takes longer than
        the work itself.
        """
        with self._turn:
            while (batch := self.take(pending)) and len(batch) == _BATCH:
                self._run_batch(batch, worker)
            return batch

    def _run_batch(self, batch: Sequence[Task], worker: Worker) -> None:
        size = 0
        for task in batch:
            if self.failure is not None:
                raise _AbandonedError
            worker.attempt(task.run, worker)
            size += task.size
        with self.changed:
            self._done += size

    def _fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()


def with_sound_backend(
    job: Callable[[Pool], T], backend: str, total: int, progress: Progress | None, searching: bool
) -> T:
    """Run ``job``. With ``auto``, it starts again on the next backend if one proves faulty."""
    faults: list[KernelError] = []
    while True:
        pool = Pool(backend, total, progress, searching, faults)
        try:
            return job(pool)
        except KernelError as fault:
            faults.append(fault)
