"""What `algorithm=` does in the analyses of latents."""

from collections.abc import Callable, Iterable

from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.algorithms.candidates import find_algorithm
from factorlens.analysis.plan import Plan, usual_length
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.algorithms import Algorithm, variables_of
from factorlens.core.checks import check_count, listed
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task, check_task
from factorlens.core.variables import Variable


def seen_by(algorithm: Algorithm | str | None, task: Task, n_context: int | None) -> Task:
    """The task with the algorithm's variables as its latents or, with none, as it is."""
    if algorithm is None:
        return task
    found = find_algorithm(check_task(task), algorithm)
    return AlgorithmTask(task, found, usual_length(task, n_context))


def why_no_contexts(plan: Plan, latent: str, n_query: int = 1) -> str | None:
    """The reason, if the model cannot be run on true counterfactuals. It can on a latent's."""
    if not isinstance(plan.task, AlgorithmTask):
        return None
    return plan.task.why_no_contexts(latent, plan.n_context, n_query)


def check_contexts(what: str, plan: Plan, latent: str, n_query: int = 1) -> None:
    if reason := why_no_contexts(plan, latent, n_query):
        raise ValueError(
            f"{what} needs the model's answers after a true change, but {reason}. Use probe, or "
            "das with its default fit_to, which need none."
        )


def audited_variables(
    task: AlgorithmTask, names: str | Iterable[str] | None, n_context: int | None
) -> list[str]:
    """By default all that have a fixed size and bear on the answer, each as a whole."""
    length = check_count("n_context", usual_length(task, n_context))
    if names is None:
        fixed = [name for name, each in task.latents.items() if isinstance(each, Variable)]
        # With none, the errors below say what is wrong with them.
        names = [name for name in fixed if task.matters(name, length)] or task.latents
    chosen = [names] if isinstance(names, str) else listed("latents", names)
    for name in chosen:
        task.why_no_contexts(name, length)
    return chosen


def as_target(
    algorithm: Algorithm | str, task: Task, name: object, n_context: int | None
) -> Callable[[Episodes], Float[Tensor, "batch ..."]]:
    """A function that gives a probe this variable, under its name."""
    if not isinstance(name, str):
        raise TypeError(f"With algorithm=, a target is the name of a variable, got {name!r}.")
    found = find_algorithm(check_task(task), algorithm)
    part = AlgorithmTask(task, found, usual_length(task, n_context)).part(name, may_grow=True)

    def target(episodes: Episodes) -> Float[Tensor, "batch ..."]:
        return part.select(variables_of(found, episodes)[part.name])

    target.__name__ = target.__qualname__ = name
    return target
