"""Has an in-context learner inferred the hidden variable, where is it kept, and is it used?

The public names are imported on first use, because torch and TransformerLens take seconds to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from factorlens.analysis.algorithms.compare import compare
    from factorlens.analysis.algorithms.result import Comparison
    from factorlens.analysis.alignment.das import das
    from factorlens.analysis.alignment.result import DASResult
    from factorlens.analysis.alignment.subspace import Subspace
    from factorlens.analysis.alignment.tensors import das_tensors
    from factorlens.analysis.attribution.attribute import AttributionResult, attribute
    from factorlens.analysis.audit.audit import audit
    from factorlens.analysis.audit.result import Audit
    from factorlens.analysis.audit.verdict import Verdict
    from factorlens.analysis.components.scores import icl_score, in_context_score, in_weights_score
    from factorlens.analysis.components.tracking import plot_scores, track_scores
    from factorlens.analysis.evaluate import EvaluationResult, evaluate
    from factorlens.analysis.interventions.effect_map import EffectMap
    from factorlens.analysis.interventions.erase import ErasureResult, erase
    from factorlens.analysis.interventions.patch import patch
    from factorlens.analysis.interventions.result import InterventionResult
    from factorlens.analysis.interventions.steer import steer
    from factorlens.analysis.interventions.trace import trace
    from factorlens.analysis.interventions.write import write
    from factorlens.analysis.probing.probe import probe, probe_tensors
    from factorlens.analysis.probing.result import Probe, ProbeResult
    from factorlens.analysis.result import Result
    from factorlens.analysis.vectors.function_vector import function_vector
    from factorlens.analysis.vectors.result import FunctionVector, VectorResult
    from factorlens.analysis.vectors.task_vector import task_vector
    from factorlens.core.algorithms.algorithm import Algorithm
    from factorlens.core.episodes import Episodes
    from factorlens.core.lengths import ContextLength
    from factorlens.core.protocol import Model
    from factorlens.core.randomness import Draw
    from factorlens.core.sequences.beliefs import BeliefTask
    from factorlens.core.sequences.task import SequenceTask
    from factorlens.core.settings import TrainingSettings
    from factorlens.core.site import Joint, Site
    from factorlens.core.storage import FormatError
    from factorlens.core.task.base import Task
    from factorlens.core.task.latents import Latents
    from factorlens.core.task.registry import list_tasks, make_task
    from factorlens.core.task.text import TextTask
    from factorlens.core.variables import Categorical, Continuous, Opaque
    from factorlens.experiments.construction_check import ConstructionCheck, check_construction
    from factorlens.experiments.diagnose import Diagnosis, diagnose
    from factorlens.experiments.studies.reproduce import StudyResult, reproduce
    from factorlens.experiments.sweeps.sweep import SweepResult, sweep
    from factorlens.loading import load
    from factorlens.models.base import HookedModel
    from factorlens.models.catalog import make_model
    from factorlens.models.hand_built.family import HandBuilt, hand_built, list_hand_built
    from factorlens.models.shipped import list_models
    from factorlens.models.wrapped.wrap import wrap
    from factorlens.training.callbacks import Progress
    from factorlens.training.loggers import log_to
    from factorlens.training.minimize import minimize
    from factorlens.training.run import Run
    from factorlens.training.train import train

_NAMES_BY_MODULE = {
    "analysis.algorithms.compare": ["compare"],
    "analysis.algorithms.result": ["Comparison"],
    "analysis.attribution.attribute": ["AttributionResult", "attribute"],
    "analysis.audit.audit": ["audit"],
    "analysis.audit.result": ["Audit"],
    "analysis.alignment.das": ["das"],
    "analysis.alignment.result": ["DASResult"],
    "analysis.alignment.tensors": ["das_tensors"],
    "analysis.interventions.erase": ["ErasureResult", "erase"],
    "analysis.interventions.effect_map": ["EffectMap"],
    "analysis.interventions.trace": ["trace"],
    "analysis.interventions.write": ["write"],
    "analysis.evaluate": ["EvaluationResult", "evaluate"],
    "analysis.probing.result": ["Probe", "ProbeResult"],
    "analysis.interventions.result": ["InterventionResult"],
    "analysis.interventions.patch": ["patch"],
    "analysis.probing.probe": ["probe", "probe_tensors"],
    "analysis.result": ["Result"],
    "analysis.components.scores": ["icl_score", "in_context_score", "in_weights_score"],
    "analysis.interventions.steer": ["steer"],
    "analysis.alignment.subspace": ["Subspace"],
    "analysis.components.tracking": ["plot_scores", "track_scores"],
    "analysis.audit.verdict": ["Verdict"],
    "core.algorithms.algorithm": ["Algorithm"],
    "core.episodes": ["Episodes"],
    "core.task.latents": ["Latents"],
    "core.lengths": ["ContextLength"],
    "core.protocol": ["Model"],
    "core.randomness": ["Draw"],
    "core.task.registry": ["list_tasks", "make_task"],
    "core.sequences.beliefs": ["BeliefTask"],
    "core.sequences.task": ["SequenceTask"],
    "core.settings": ["TrainingSettings"],
    "core.site": ["Joint", "Site"],
    "core.storage": ["FormatError"],
    "core.task.base": ["Task"],
    "core.variables": ["Categorical", "Continuous", "Opaque"],
    "experiments.construction_check": ["ConstructionCheck", "check_construction"],
    "experiments.diagnose": ["Diagnosis", "diagnose"],
    "experiments.studies.reproduce": ["StudyResult", "reproduce"],
    "experiments.sweeps.sweep": ["SweepResult", "sweep"],
    "core.task.text": ["TextTask"],
    "analysis.vectors.result": ["FunctionVector", "VectorResult"],
    "analysis.vectors.function_vector": ["function_vector"],
    "analysis.vectors.task_vector": ["task_vector"],
    "loading": ["load"],
    "models.base": ["HookedModel"],
    "models.catalog": ["make_model"],
    "models.hand_built.family": ["HandBuilt", "hand_built", "list_hand_built"],
    "models.shipped": ["list_models"],
    "models.wrapped.wrap": ["wrap"],
    "training.loggers": ["log_to"],
    "training.minimize": ["minimize"],
    "training.run": ["Run"],
    "training.train": ["Progress", "train"],
}

__all__ = [
    "Algorithm",
    "AttributionResult",
    "Audit",
    "BeliefTask",
    "Categorical",
    "Comparison",
    "ConstructionCheck",
    "ContextLength",
    "Continuous",
    "DASResult",
    "Diagnosis",
    "Draw",
    "EffectMap",
    "Episodes",
    "ErasureResult",
    "EvaluationResult",
    "FormatError",
    "FunctionVector",
    "HandBuilt",
    "HookedModel",
    "InterventionResult",
    "Joint",
    "Latents",
    "Model",
    "Opaque",
    "Probe",
    "ProbeResult",
    "Progress",
    "Result",
    "Run",
    "SequenceTask",
    "Site",
    "StudyResult",
    "Subspace",
    "SweepResult",
    "Task",
    "TextTask",
    "TrainingSettings",
    "VectorResult",
    "Verdict",
    "attribute",
    "audit",
    "check_construction",
    "compare",
    "das",
    "das_tensors",
    "diagnose",
    "erase",
    "evaluate",
    "function_vector",
    "hand_built",
    "icl_score",
    "in_context_score",
    "in_weights_score",
    "list_hand_built",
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
    "task_vector",
    "trace",
    "track_scores",
    "train",
    "wrap",
    "write",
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
