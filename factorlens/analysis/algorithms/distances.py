"""How far a candidate's answers are from a model's."""

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.core.batch import Answers
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task
from factorlens.core.variables import Categorical

Distances = Float[Tensor, " batch"]

ROUNDING = 1e-10  # of the answers' variation; single precision leaves about 1e-13

_LEAST_LOG = -50.0  # so that a class that one side rules out is at a finite distance


def distance_name(task: Task) -> str:
    return "kl" if isinstance(task.y, Categorical) else "squared_distance"


def distances(task: Task, episodes: Episodes, candidate: Answers, model: Answers) -> Distances:
    """For each episode, the mean squared difference, or KL(candidate ‖ model) in nats."""
    candidate, model = _comparable(task, candidate), _comparable(task, model)
    if isinstance(task.y, Categorical):
        terms = (candidate.exp() * (candidate - model)).sum(-1)
        return terms.clamp(min=0).flatten(1).mean(-1)
    squares = (candidate - model).square()
    if (scored := task.scored_outputs(episodes)) is None:
        return squares.mean((1, 2))
    scored = scored[:, episodes.n_context :]
    return squares.where(scored, 0).sum((1, 2)) / scored.sum((1, 2))


def nearest_constant(task: Task, model: Answers) -> Answers:
    """The one answer that is least far from all of these."""
    return _comparable(task, model).mean((0, 1)).flatten().expand(model.shape)


def _comparable(task: Task, answers: Answers) -> Float[Tensor, "batch n_query ..."]:
    answers = answers.to(torch.float64)
    if isinstance(task.y, Categorical):
        return task.y.unflatten(answers).log_softmax(-1).clamp(min=_LEAST_LOG)
    return answers
