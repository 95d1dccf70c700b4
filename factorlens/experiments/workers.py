"""Running jobs in a bounded number of local processes."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import cloudpickle
import loky
import torch

from factorlens.experiments.jobs import Job

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc would otherwise hand every large activation back to the system, which costs 15% of a step.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
_MOST_DEFAULT_WORKERS = 8


def default_workers() -> int:
    """One a core, up to a number whose copies of torch fit a laptop. Fewer share a GPU."""
    most = 2 if torch.cuda.is_available() else _MOST_DEFAULT_WORKERS
    return min(int(loky.cpu_count()), most)


def run_jobs(jobs: Sequence[Job], workers: int) -> Iterator[tuple[Job, str | None]]:
    """Each job as it ends, with its error. With no workers, they run in this process."""
    if workers == 0:
        yield from ((job, job.run()) for job in jobs)
        return
    # From the size of the pool and not the jobs left, so that a resumed job keeps its threads.
    threads = str(max(1, min(torch.get_num_threads(), loky.cpu_count() // workers)))
    environment = {**dict.fromkeys(_THREAD_VARIABLES, threads), **_KEEP_MEMORY}
    waiting = deque(jobs)
    # An executor for each worker, because one process that dies breaks all of its executor's jobs.
    idle: list[loky.ProcessPoolExecutor] = []
    running: dict[Future[str | None], tuple[Job, loky.ProcessPoolExecutor]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job = waiting.popleft()
                try:
                    pickled = cloudpickle.dumps(job)
                except Exception as error:
                    raise TypeError(
                        f"The function or its grid cannot be sent to another process ({error}). "
                        "Build such objects inside the function, or pass workers=0."
                    ) from error
                executor = idle.pop() if idle else loky.ProcessPoolExecutor(1, env=environment)
                running[executor.submit(_run_pickled, pickled)] = job, executor
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, executor = running[future]
                if (crash := future.exception()) is None:
                    idle.append(executor)
                elif isinstance(crash, KeyboardInterrupt):
                    raise crash
                else:
                    executor.shutdown(kill_workers=True)
                del running[future]
                yield job, future.result() if crash is None else job.fail(_explain(crash))
    finally:
        for executor in (*idle, *(executor for _, executor in running.values())):
            executor.shutdown(kill_workers=True)


def _run_pickled(pickled: bytes) -> str | None:
    job: Job = cloudpickle.loads(pickled)
    return job.run()


def _explain(crash: BaseException) -> str:
    if isinstance(crash, loky.BrokenProcessPool):
        return "The job's process died. If it ran out of memory, use fewer workers."
    return f"{type(crash).__name__}: {crash}"
