"""What stands for factorlens's own functions and classes in a job's key.

Release 0.1.0 knew them by their bytecode and their modules. Those values are frozen here, so that
its folders resume however the package changes. Whatever is not listed goes by its name alone.
"""

import sys
from types import FunctionType

_PACKAGES = ("factorlens", "factorlens_tasks")
_DECORATORS = ("contextlib", "torch")

_PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_DIGESTS = {
    "_train_and_score": "8c25db334110 ed3eb93f5d21 2e81e93050b9 776de919d332",
    "attribute": "c0526bdf8d20 b48ccbc062fc 9090e3713f21 75c376a33f12",
    "audit": "aef2a97626f6 cf94ab6b5bd6 2d8c5a109788 a9d18a6b790e",
    "check_construction": "5183f0633d09 87c0b53f855a 3387ab55864b f07537f69146",
    "das": "36dbb06648e2 7ac7d1586d73 7220b5732372 f5aed551cec7",
    "das_tensors": "2212e6040465 fbe1b3a6f988 e843f49312b0 a313fb922164",
    "diagnose": "423c509b7b97 54885e87917f a7a9c7b3bf12 b96d0d69c5bd",
    "erase": "830adc02f38e 881ba1ff9356 7c15c334e95c 426af3f57797",
    "evaluate": "1c28365a1b1b f0aa6be1454b b5861a73e359 5f27a2050329",
    "icl_score": "e9ace6c8f2bb aefd649fc2dc 2b0d6b393ed5 dceba1a76374",
    "in_context_score": "9846126265c5 29c000bdd205 8b34df87780e 20c25a045f4d",
    "in_weights_score": "c9b95defed53 b4c1549a624d 2c667a020bf8 5adbddfaedda",
    "patch": "61f0ae354808 b5d4f790b33a 86edcc2910fb d9fe79cb4d11",
    "probe": "d496c6c393b1 56e6ea7ebc24 ebf0a21cf61f 826a3748c138",
    "probe_tensors": "11035113ebda 5ba1899051bb ccb0705496b7 44ad7d5062b7",
    "steer": "0e64a228e901 88af89555874 032af01514dc e5a706b315c3",
}
_MODULES = {
    "Audit": "analysis.audit_result",
    "Categorical": "core.variables",
    "Continuous": "core.variables",
    "Draw": "core.randomness",
    "Episodes": "core.episodes",
    "Opaque": "core.variables",
    "Probe": "analysis.fitted_probe",
    "Result": "analysis.result",
    "Run": "training.run",
    "Site": "core.site",
    "Subspace": "analysis.subspace",
    "Task": "core.task",
    "TrainingSettings": "core.settings",
}
_TASK_MODULES = {
    "Alchemy": "alchemy",
    "GaussianProcess": "gaussian_process",
    "GeneExpression": "gene_expression",
    "HiddenFactor": "hidden_factor",
    "HodgkinHuxley": "hodgkin_huxley",
    "LinearClassification": "classification",
    "LinearRegression": "linear_regression",
    "MLPClassification": "classification",
    "MLPRegression": "mlp_regression",
    "Raven": "raven",
    "SST": "sst",
    "Sinusoid": "sinusoid",
    "WordRelation": "word_relation",
}


def is_ours(function: FunctionType) -> bool:
    """A user's wrapper may have taken the name and the module of one of ours."""
    named, written = (
        str(module).partition(".")[0]
        for module in (function.__module__, function.__globals__.get("__name__"))
    )
    return named in _PACKAGES and written in _PACKAGES + _DECORATORS


def digests_by_python(function: FunctionType) -> dict[tuple[int, int], str]:
    """By Python's version."""
    return dict(zip(_PYTHONS, _DIGESTS.get(function.__qualname__, "").split(), strict=False))


def frozen_digest(function: FunctionType) -> str:
    return digests_by_python(function).get(sys.version_info[:2], "")


def class_name(kind: type) -> str:
    module = kind.__module__
    for package, frozen in zip(_PACKAGES, (_MODULES, _TASK_MODULES), strict=True):
        if module.startswith(f"{package}."):
            module = f"{package}.{frozen.get(kind.__qualname__, '')}".rstrip(".")
    return f"{module}.{kind.__qualname__}"
