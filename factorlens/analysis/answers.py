"""Answers to a task's queries as scored outcomes, and the best answer that ignores the context."""

import warnings
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from torch import Tensor

from factorlens.analysis.plan import Plan
from factorlens.analysis.scoring import Outcome
from factorlens.core.algorithm_task import AlgorithmTask
from factorlens.core.batch import Answers as Answers
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import derive_seed
from factorlens.core.task import Counterfactuals, Task, TextTask
from factorlens.core.variables import Categorical, Distribution

_N_EPISODES = 4096
_ROUNDING = 1e-5
_LEAF_SIZES = (2, 8, 32, 128)


def has_own_metric(task: Task) -> bool:
    return task.metric not in (None, task.y.metric)


def writes_text(model: Model, plan: Plan) -> bool:
    """Whether the answers are free text, and not one of a set of labels."""
    return isinstance(underlying(plan.task), TextTask) and model.prepare(plan.trial()).can_grade


def units_of(task: Task, episodes: Episodes) -> Int[Tensor, " batch*n_query"]:
    """What an interval resamples. A list has only so many texts, however often they are asked."""
    if not hasattr(underlying(task), "texts"):
        return torch.arange(len(episodes)).repeat_interleave(episodes.n_query)
    queries = episodes.x_query.flatten(0, 1)
    units: Tensor = queries.reshape(len(queries), -1).unique(dim=0, return_inverse=True)[1]
    return units


def underlying(task: Task) -> Task:
    return task._task if isinstance(task, AlgorithmTask) else task


def standard_score(
    task: Task, answers: Answers, episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """A squared error, a correctness or a KL, so that its direction and best value are known."""
    if has_own_metric(task):
        return Task.score(task, answers, episodes)
    return task.score(answers, episodes)


def outcome_of(
    task: Task, answers: Answers, episodes: Episodes, unchanged: Answers | None = None
) -> Outcome:
    shape = (len(episodes), episodes.n_query, task.y.width)
    if answers.shape != shape:
        raise ValueError(
            f"Answers to {type(task).__name__} need shape {list(shape)}, with logits for class "
            f"labels, but got {list(answers.shape)}. Check its reference and context_free."
        )
    scored = task.scored_outputs(episodes)
    variable, right = task._right_answers(episodes)
    return Outcome(
        variable,
        answers.flatten(0, 1),
        right.flatten(0, 1),
        scores=standard_score(task, answers, episodes).flatten(),
        groups=units_of(task, episodes),
        unchanged=None
        if unchanged is None
        else standard_score(task, unchanged, episodes).flatten(),
        scored=None if scored is None else scored[:, episodes.n_context :].flatten(0, 1),
    )


def answers_differ(task: Task, first: Episodes, second: Episodes) -> Bool[Tensor, " batch"]:
    variable, ours = task._right_answers(first)
    theirs = task._right_answers(second)[1]
    if isinstance(variable, Distribution):  # two ways to one belief round differently
        return ((ours - theirs).abs() > _ROUNDING).flatten(1).any(1)
    return (ours != theirs).flatten(1).any(1)


def warn_if_nothing_changes(task: Task, drawn: Counterfactuals, latent: str) -> None:
    if not answers_differ(task, drawn.base, drawn.target).any():
        warnings.warn(
            f"Changing {latent} changes no right answer in these episodes, so this score cannot "
            "show whether the model uses it. Choose a latent or a split in which it matters.",
            stacklevel=4,
        )


class ContextFree:
    """The task's own answer from the query alone, or else the best of a few regressors."""

    def __init__(self, task: Task, n_context: int, seed: int) -> None:
        self._task, self._n_context, self._seed = task, n_context, seed
        self._regressor: Any = None

    def __call__(self, episodes: Episodes) -> Answers:
        if (exact := self._task._context_free(episodes)) is not None:
            return exact
        if self._regressor is None:
            self._regressor = self._fit()
        return self._answer(self._regressor, episodes)

    def _fit(self) -> Any:
        task = self._task
        fit, validation = (
            task.sample(
                _N_EPISODES,
                n_context=self._n_context,
                split=split,
                seed=derive_seed(self._seed, "context_free", index),
            )
            for index, split in enumerate((task.fit_split, "validation"))
        )
        x, y = task.x.encode(fit.x_query[:, 0]), task.y.encode(fit.y_query[:, 0]).squeeze(-1)
        forest = partial(ExtraTreesRegressor, 32, max_features=min(x.shape[1], 64), random_state=0)
        candidates = [DummyRegressor(), Ridge(), *(forest(min_samples_leaf=n) for n in _LEAF_SIZES)]

        def error(regressor: Any) -> float:
            mean_score = float(
                standard_score(task, self._answer(regressor, validation), validation).mean()
            )
            return -mean_score if task.y.metric == "accuracy" else mean_score

        return min((each.fit(x.numpy(), y.numpy()) for each in candidates), key=error)

    def _answer(self, regressor: Any, episodes: Episodes) -> Answers:
        x = self._task.x.encode(episodes.x_query)
        means = torch.from_numpy(regressor.predict(x.flatten(0, 1).numpy())).float()
        means = means.reshape(*x.shape[:2], -1)
        return means.clamp(min=1e-6).log() if isinstance(self._task.y, Categorical) else means
