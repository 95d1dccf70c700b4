"""Has an in-context learner inferred the hidden variable, where is it kept, and is it used?

The public names are imported on first use, because torch and TransformerLens take seconds to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from factorlens.analysis.attribute import AttributionResult, attribute
    from factorlens.analysis.audit import audit
    from factorlens.analysis.audit_result import Audit
    from factorlens.analysis.das import das
    from factorlens.analysis.das_result import DASResult
    from factorlens.analysis.das_tensors import das_tensors
    from factorlens.analysis.erase import ErasureResult, erase
    from factorlens.analysis.evaluate import EvaluationResult, evaluate
    from factorlens.analysis.fitted_probe import Probe, ProbeResult
    from factorlens.analysis.intervention_result import InterventionResult
    from factorlens.analysis.patch import patch
    from factorlens.analysis.probe import probe, probe_tensors
    from factorlens.analysis.result import Result
    from factorlens.analysis.scores import icl_score, in_context_score, in_weights_score
    from factorlens.analysis.steer import steer
    from factorlens.analysis.subspace import Subspace
    from factorlens.analysis.tracking import plot_scores, track_scores
    from factorlens.analysis.verdict import Verdict
    from factorlens.core.episodes import Episodes
    from factorlens.core.latents import Latents
    from factorlens.core.lengths import ContextLength
    from factorlens.core.protocol import Model
    from factorlens.core.randomness import Draw
    from factorlens.core.registry import list_tasks, make_task
    from factorlens.core.settings import TrainingSettings
    from factorlens.core.site import Site
    from factorlens.core.storage import FormatError
    from factorlens.core.task import Task
    from factorlens.core.variables import Categorical, Continuous, Opaque
    from factorlens.experiments.construction_check import ConstructionCheck, check_construction
    from factorlens.experiments.diagnose import Diagnosis, diagnose
    from factorlens.experiments.reproduce import StudyResult, reproduce
    from factorlens.experiments.sweep import ChangedCodeWarning, SweepResult, sweep
    from factorlens.loading import load
    from factorlens.models.base import HookedModel
    from factorlens.models.catalog import make_model
    from factorlens.models.shipped import list_models
    from factorlens.models.wrapping import wrap
    from factorlens.training.loggers import log_to
    from factorlens.training.minimize import minimize
    from factorlens.training.run import Run
    from factorlens.training.train import Progress, train

_NAMES_BY_MODULE = {
    "analysis.attribute": ["AttributionResult", "attribute"],
    "analysis.audit": ["audit"],
    "analysis.audit_result": ["Audit"],
    "analysis.das": ["das"],
    "analysis.das_result": ["DASResult"],
    "analysis.das_tensors": ["das_tensors"],
    "analysis.erase": ["ErasureResult", "erase"],
    "analysis.evaluate": ["EvaluationResult", "evaluate"],
    "analysis.fitted_probe": ["Probe", "ProbeResult"],
    "analysis.intervention_result": ["InterventionResult"],
    "analysis.patch": ["patch"],
    "analysis.probe": ["probe", "probe_tensors"],
    "analysis.result": ["Result"],
    "analysis.scores": ["icl_score", "in_context_score", "in_weights_score"],
    "analysis.steer": ["steer"],
    "analysis.subspace": ["Subspace"],
    "analysis.tracking": ["plot_scores", "track_scores"],
    "analysis.verdict": ["Verdict"],
    "core.episodes": ["Episodes"],
    "core.latents": ["Latents"],
    "core.lengths": ["ContextLength"],
    "core.protocol": ["Model"],
    "core.randomness": ["Draw"],
    "core.registry": ["list_tasks", "make_task"],
    "core.settings": ["TrainingSettings"],
    "core.site": ["Site"],
    "core.storage": ["FormatError"],
    "core.task": ["Task"],
    "core.variables": ["Categorical", "Continuous", "Opaque"],
    "experiments.construction_check": ["ConstructionCheck", "check_construction"],
    "experiments.diagnose": ["Diagnosis", "diagnose"],
    "experiments.reproduce": ["StudyResult", "reproduce"],
    "experiments.sweep": ["ChangedCodeWarning", "SweepResult", "sweep"],
    "loading": ["load"],
    "models.base": ["HookedModel"],
    "models.catalog": ["make_model"],
    "models.shipped": ["list_models"],
    "models.wrapping": ["wrap"],
    "training.loggers": ["log_to"],
    "training.minimize": ["minimize"],
    "training.run": ["Run"],
    "training.train": ["Progress", "train"],
}

__all__ = [
    "AttributionResult",
    "Audit",
    "Categorical",
    "ChangedCodeWarning",
    "ConstructionCheck",
    "ContextLength",
    "Continuous",
    "DASResult",
    "Diagnosis",
    "Draw",
    "Episodes",
    "ErasureResult",
    "EvaluationResult",
    "FormatError",
    "HookedModel",
    "InterventionResult",
    "Latents",
    "Model",
    "Opaque",
    "Probe",
    "ProbeResult",
    "Progress",
    "Result",
    "Run",
    "Site",
    "StudyResult",
    "Subspace",
    "SweepResult",
    "Task",
    "TrainingSettings",
    "Verdict",
    "attribute",
    "audit",
    "check_construction",
    "das",
    "das_tensors",
    "diagnose",
    "erase",
    "evaluate",
    "icl_score",
    "in_context_score",
    "in_weights_score",
    "list_models",
    "list_tasks",
    "load",
    "log_to",
    "make_model",
    "make_task",
    "minimize",
    "patch",
    "plot_scores",
    "probe",
    "probe_tensors",
    "reproduce",
    "steer",
    "sweep",
    "track_scores",
    "train",
    "wrap",
]

if not TYPE_CHECKING:  # a type checker should still report mistyped names

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
