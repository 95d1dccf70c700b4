"""The best answer that ignores the context."""

from functools import partial
from typing import Any

import torch
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge

from factorlens.analysis.engine.scorers import standard_score
from factorlens.core.batch import Answers
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import derive_seed
from factorlens.core.task import Task
from factorlens.core.variables import Categorical

_N_EPISODES = 4096
_LEAF_SIZES = (2, 8, 32, 128)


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
