"""The seeds of a case run in one process, under limits, and are kept one by one."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks import limits, store
from benchmarks.accuracy.groups import Case
from benchmarks.accuracy.outcomes import Result


@dataclass(frozen=True)
class Job:
    case: Case
    seeds: Sequence[int]
    out: Path
    seconds: int
    memory_gb: float

    def path(self, seed: int) -> Path:
        return self.out / f"{self.case}-{seed}.json"

    def results(self) -> dict[int, Result]:
        records = {seed: store.read(self.path(seed)) for seed in self.seeds}
        return {seed: Result(**record) for seed, record in records.items() if record}

    def missing(self) -> list[int]:
        return [seed for seed in self.seeds if not self.path(seed).exists()]

    def keep(self, seed: int, result: Result) -> None:
        store.write(self.path(seed), asdict(replace(result, source=self.case.source)))

    def work(self) -> None:
        """Run the missing seeds. This is all that its process does."""
        # A fit would catch Ctrl-C, and its unfinished result would be kept.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        limits.cap_memory(self.memory_gb)
        log = self.out / f"{self.case}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        for seed in self.missing():
            limits.cap_time(self.seconds)
            start = time.process_time()
            try:
                result = self.case.trial(seed)
            except Exception as error:
                traceback.print_exc()
                result = Result("failed", f"{type(error).__name__}: {error}")
            self.keep(seed, replace(result, seconds=time.process_time() - start))

    def close(self, status: int | None) -> None:
        """If the process died, fail the seed that it was on and those after it."""
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        failure = {
            -signal.SIGXCPU: Result(
                "failed", f"Over {self.seconds} s of CPU time.", seconds=self.seconds
            ),
            -signal.SIGALRM: Result("failed", "It hung."),
            limits.OUT_OF_MEMORY: Result("failed", f"Over {self.memory_gb:g} GB."),
        }.get(status, Result("failed", f"It crashed, with status {status}."))
        for seed in self.missing():
            self.keep(seed, failure)
            failure = Result("failed", "Not run, since an earlier seed did not end.")


def run(jobs: Sequence[Job], side_by_side: int) -> Iterator[Job]:
    """Yield each job as it ends."""
    # Workers fork from a server that has imported the library, but not started JAX.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    waiting = list(jobs)
    running: dict[int, tuple[BaseProcess, Job]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < side_by_side:
                job = waiting.pop(0)
                process = context.Process(target=job.work)
                process.start()
                running[process.sentinel] = process, job
            process, job = running.pop(wait(running)[0])
            process.join()
            job.close(process.exitcode)
            yield job
    finally:
        for process, _ in running.values():
            process.kill()
