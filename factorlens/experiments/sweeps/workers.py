"""Running jobs in a bounded number of local processes."""

import copy
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cache

import cloudpickle
import loky
import psutil
import torch

from factorlens.experiments.sweeps.jobs import Job, error_text

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# glibc would otherwise hand every large activation back to the system, which costs 15% of a step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# loky would take the memory that a larger job needs for a leak, and restart the worker.
_NO_RESTARTS = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**62)}
_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_MOST_DEFAULT_WORKERS = 8


def default_workers() -> int:
    """One a core, up to a number whose copies of torch fit a laptop. Fewer share each GPU."""
    return min(int(loky.cpu_count()), 2 * len(_visible_gpus()) or _MOST_DEFAULT_WORKERS)


def run_jobs(jobs: Sequence[Job], workers: int) -> Generator[tuple[Job, str | None], None, None]:
    """Each job as it ends, with its error. With no workers, they run in this process."""
    if workers == 0:
        # As in a worker, a job gets its own arguments, or it would train the last one's model.
        yield from ((job, copy.deepcopy(job).run()) for job in jobs)
        return
    environments = _environments(workers)
    waiting, idle = deque(jobs), deque(range(workers))
    # An executor for each worker, because one process that dies breaks all of its executor's jobs.
    executors: dict[int, loky.ProcessPoolExecutor] = {}
    running: dict[Future[str | None], tuple[Job, int]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                job, worker = waiting.popleft(), idle.popleft()
                if worker not in executors:
                    executors[worker] = loky.ProcessPoolExecutor(1, env=environments[worker])
                running[executors[worker].submit(_run_pickled, job.pickled(), os.getpid())] = (
                    job,
                    worker,
                )
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                if isinstance(crash := future.exception(), KeyboardInterrupt):
                    raise crash
                if crash is not None:
                    executors.pop(worker).shutdown(kill_workers=True)
                idle.append(worker)
                yield job, future.result() if crash is None else job.fail(_explain(crash))
    finally:
        for worker, executor in executors.items():
            executor.shutdown(kill_workers=worker not in idle)  # killing leaks semaphores


def _environments(workers: int) -> list[dict[str, str]]:
    """Each worker's share of the cores, and its one GPU."""
    # From the size of the pool and not the jobs left, so that a resumed job keeps its threads.
    threads = str(max(1, min(torch.get_num_threads(), loky.cpu_count() // workers)))
    shared = {**dict.fromkeys(THREAD_VARIABLES, threads), **KEEP_MEMORY, **_NO_RESTARTS}
    if not (gpus := _visible_gpus()):
        return [shared] * workers
    return [{**shared, _GPU_VARIABLE: gpus[worker % len(gpus)]} for worker in range(workers)]


def _visible_gpus() -> list[str]:
    """As a new process must name them, which under a scheduler is not from 0."""
    count = torch.cuda.device_count()
    if chosen := os.environ.get(_GPU_VARIABLE):
        return [name.strip() for name in chosen.split(",")][:count]
    return [str(index) for index in range(count)]


@cache
def _end_with(sweep: int) -> None:
    """A sweep that is killed cannot end its workers, and they would wait for good."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(sweep)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _run_pickled(pickled: bytes, sweep: int) -> str | None:
    _end_with(sweep)
    job: Job = cloudpickle.loads(pickled)
    return job.run()


def _explain(crash: BaseException) -> str:
    if isinstance(crash, loky.BrokenProcessPool):
        return "The job's process died. If it ran out of memory, use fewer workers."
    return error_text(crash)
