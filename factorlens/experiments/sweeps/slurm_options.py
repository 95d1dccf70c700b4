"""From the `slurm=` argument to the parameters of submitit's executor."""

import math
from collections.abc import Mapping
from typing import Any

from factorlens.core.checks import check_count, check_positive
from factorlens.experiments.sweeps.workers import KEEP_MEMORY, THREAD_VARIABLES

Slurm = bool | Mapping[str, Any] | None

# Each default gives way to any option that asks for the same thing, since sbatch refuses both.
_DEFAULTS = {
    "gpus_per_node": (1, ("gres", "gpus", "gpus_per_task")),
    "cpus_per_task": (4, ("cpus_per_gpu",)),
    "mem_gb": (16, ("mem", "mem_per_cpu", "mem_per_gpu")),
    "timeout_min": (12 * 60, ()),
    "requeue": (True, ("no_requeue",)),
}
_REFUSED = {
    "time": "Give timeout_min, in minutes.",
    "array": "The grid makes the array, and workers limits it.",
    "array_parallelism": "Pass workers to the sweep.",
    "additional_parameters": "Put sbatch's options directly in slurm.",
    "clusters": "Set SLURM_CLUSTERS, so that squeue asks the same cluster.",
    "signal": "Jobs need theirs to be requeued in time.",
    **dict.fromkeys(("output", "error"), "The logs go in the folder slurm, inside out."),
}
_SHORTEST_MINUTES = 4  # a job is told to requeue itself up to 150 seconds before its limit


def executor_parameters(slurm: Slurm) -> dict[str, Any]:
    if not isinstance(slurm, bool | Mapping):
        raise TypeError(f"slurm must be True or a dict like {{'partition': 'gpu'}}, got {slurm!r}.")
    given = {} if isinstance(slurm, bool) else slurm
    options = {str(name).replace("-", "_"): value for name, value in given.items()}
    if refused := options.keys() & _REFUSED:
        raise ValueError(f"slurm does not take {min(refused)!r}. {_REFUSED[min(refused)]}")
    for name, (default, rivals) in _DEFAULTS.items():
        if not options.keys() & rivals:
            options.setdefault(name, default)
    minutes = check_count("timeout_min", options.pop("timeout_min"), at_least=_SHORTEST_MINUTES)
    if (gigabytes := options.pop("mem_gb", None)) is not None:
        options["mem"] = f"{math.ceil(1024 * check_positive('mem_gb', gigabytes))}M"
    if str(options.get("gpus_per_node")) == "0":  # a cluster with no GPUs refuses even that
        del options["gpus_per_node"]
    setup = options.pop("setup", None) or []
    # srun does not inherit the job's CPUs, and the login node's threads are not the job's.
    threads = (*THREAD_VARIABLES, "SRUN_CPUS_PER_TASK")
    variables = {**dict.fromkeys(threads, "${SLURM_CPUS_PER_TASK:-1}"), **KEEP_MEMORY}
    exports = [f"export {name}={value}" for name, value in variables.items()]
    return {
        "time": minutes,
        "job_name": options.pop("job_name", None) or "factorlens",
        "dependency": options.pop("dependency", None),
        "wckey": options.pop("wckey", None),
        "setup": [*exports, *([setup] if isinstance(setup, str) else setup)],
        "stderr_to_stdout": True,
        "additional_parameters": {
            name: value
            for name, value in options.items()
            if value is not None and value is not False
        },
    }
