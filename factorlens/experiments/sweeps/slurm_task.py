"""What runs on a cluster's node."""

import sys
from dataclasses import dataclass
from typing import Any

import cloudpickle

from factorlens.experiments.sweeps.jobs import Job, error_text


@dataclass(frozen=True)
class SlurmTask:
    """The job stays pickled until `import_path` is set, as it may need a script's neighbours."""

    pickled_job: bytes
    import_path: list[str]

    def __call__(self) -> str | None:
        sys.path[:0] = [folder for folder in self.import_path if folder not in sys.path]
        try:
            job: Job = cloudpickle.loads(self.pickled_job)
        except Exception as error:
            return f"The node cannot load the job ({error_text(error)}). Put its code where it can."
        # After requeueing a job, submitit raises SystemExit in it. That is no failure.
        return job.run(failures=(Exception,))

    def checkpoint(self) -> Any:
        """What submitit requeues. The same again, since `train` keeps its own checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)
