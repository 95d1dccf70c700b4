"""A finite set of training latents, and the posterior over it.

A task states no likelihood. The one here takes the inputs to say nothing of the latent, and the
outputs to be exact, to have normal noise, or to follow probabilities that the task gives. A trial
draw shows whether the task bears that out.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.algorithms import as_means
from factorlens.core.definition import Items, Outputs, TaskDefinition, is_rendered
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.randomness import Draw, defaults_for, seeded_generator
from factorlens.core.variables import RULED_OUT, Categorical, Latents

POOL_POSTERIOR = "pool posterior"
DRAWN_INPUTS = "drawn inputs"
"""The key in `Episodes.extras` under which an analysis gives x as it was before `render`."""

Means = Float[Tensor, "batch n d_out"]
"""The mean of y's encoding: for classes, their probabilities."""
ByMember = Float[Tensor, "batch member"]

_LARGEST_POOL = 2**16
_MOST_OUTPUTS = 2**31  # over all pairs of an episode and a latent
_VALUES_AT_ONCE, _WEIGHTS_AT_ONCE = 2**20, 2**22
_TRIAL_VALUES = 2**17
_LEAST_PROBABILITY = 1e-30
_ROUNDING = 1e-5  # of the outputs' size


@dataclass(eq=False)
class LatentPool:
    """The latents are drawn on the CPU, so that every device has the same pool."""

    latents: Latents
    size: int
    seed: int
    _by_device: dict[torch.device, Latents] = field(default_factory=dict)
    posterior: "PoolPosterior | None" = None  # kept once a trial has settled it

    def sample(self, batch: int, draw: Draw) -> Latents:
        if draw.device not in self._by_device:
            moved = {name: values.to(draw.device) for name, values in self.latents.items()}
            self._by_device[draw.device] = moved
        rows = draw.integers(self.size, batch)
        return {name: values[rows] for name, values in self._by_device[draw.device].items()}

    def holds(self, latents: Latents) -> bool:
        """Whether all of these episodes have latents, and those of the pool."""
        is_alike = all(
            name in latents and latents[name].shape[1:] == own.shape[1:]
            for name, own in self.latents.items()
        )
        return is_alike and not self.lacks(latents).any()

    def lacks(self, latents: Latents) -> Bool[Tensor, " batch"]:
        """Which of these episodes' latents are not in the pool."""
        # Comparing whole rows takes minutes in a large pool, so their first numbers go first.
        asked = self._rows(latents)
        firsts = next(iter(self.latents.values())).reshape(self.size, -1)[:, 0]
        is_near = torch.isin(firsts.double(), asked[:, 0])
        near = self._rows({name: values[is_near] for name, values in self.latents.items()})
        numbers = torch.cat([near, asked]).unique(dim=0, return_inverse=True)[1]
        ours, theirs = numbers.tensor_split([len(near)])
        return ~torch.isin(theirs, ours).to(next(iter(latents.values())).device)

    def _rows(self, latents: Latents) -> Float[Tensor, "batch size"]:
        flat = [latents[name][..., None].flatten(1) for name in self.latents]
        return torch.cat([values.cpu().double() for values in flat], dim=1)


class PoolPosterior:
    """It takes inputs as `g` does.

    Attributes:
        precision: That of each component's normal noise, or `None` for classes.
        doubt: If this likelihood is not the task's, the reason.
    """

    precision: Float[Tensor, " d_out"] | None = None
    doubt: str | None = None

    @staticmethod
    def of(task: TaskDefinition) -> "PoolPosterior":
        pool: LatentPool = vars(task)["_pool"]
        pool.posterior = pool.posterior or PoolPosterior(task, pool)
        return pool.posterior

    def __init__(self, task: TaskDefinition, pool: LatentPool) -> None:
        self.task, self.pool = task, pool
        self.means: Callable[[Items, Latents], Means] = task._encoded_answers
        (x, y, latents), (other_x, other_y, others) = self._trial(0), self._trial(1)
        seen, expected = task.y.encode(y[:, :-1]), self.means(x[:, :-1], latents)
        if not isinstance(task.y, Categorical):
            noise, rounding = (seen - expected).double(), _ROUNDING * seen.abs().mean((0, 1))
            variance = noise.square().mean((0, 1)) + rounding.double() ** 2
            self.precision = 1 / variance.clamp(min=1e-100)
            other_noise = task.y.encode(other_y[:, :-1]) - self.means(other_x[:, :-1], others)
            is_same = ((other_noise - noise).abs().mean((0, 1)) <= rounding).all()
            if not (is_same and _is_normal(noise[..., noise.abs().mean((0, 1)) > rounding])):
                self.doubt = "the noise is not normal"
        elif not _could_give(expected, seen):
            if _can_decode(task) and _could_give(self._decoded(x[:, :-1], latents), seen):
                self.means = self._decoded
            else:
                self.doubt = (
                    "the labels are noisy, and the task's decode does not give their probabilities"
                )
        alone, last = task.g(x[:, -1:], latents), task.g(x, latents)[:, -1:]
        if torch.isclose(alone, last, rtol=1e-2, atol=0).float().mean() < 0.99:
            self.doubt = "an answer depends on other inputs than its own"
        # In a chain, every input after the first is an output, whose likelihood is counted.
        own = slice(1 if task.queries_follow_context else None)
        if not torch.equal(x[:, own], other_x[:, own]):
            self.doubt = "the inputs depend on the latent, in a way that the task does not state"

    @property
    def why_no_algorithm(self) -> str | None:
        if self.pool.size > _LARGEST_POOL:
            return f"the pool has {self.pool.size:,} latents, and the limit is {_LARGEST_POOL:,}"
        if is_rendered(self.task):
            return "the model does not see the inputs that g takes"
        return self.doubt

    def is_affordable(self, episodes: Episodes) -> bool:
        n_items = len(episodes) * (episodes.n_context + episodes.n_query)
        return self.pool.size * n_items * self.task.y.width <= _MOST_OUTPUTS

    def log_likelihoods(self, x: Items, y: Items) -> ByMember:
        seen = self.task.y.encode(y)
        fit = torch.zeros(len(x), self.pool.size, dtype=torch.float64)
        for members, mean in self._over_pool(x) if x.shape[1] else ():
            if self.precision is None:
                fit[:, members] = (seen * mean.clamp(min=_LEAST_PROBABILITY).log()).sum((2, 3)).T
            else:
                squares = (mean - seen).double().square_().sum(2)
                fit[:, members] = -(squares @ self.precision).T / 2
        return fit.nan_to_num(nan=-torch.inf)

    def mix(self, weights: ByMember, x_query: Items) -> Means:
        """In the form of a model's predictions."""
        mixed = torch.zeros(*x_query.shape[:2], self.task.y.width, dtype=torch.float64)
        for members, mean in self._over_pool(x_query):
            mixed += torch.einsum("bm,mbnd->bnd", weights[:, members].double(), mean.double())
        return mixed.log().clamp(min=RULED_OUT) if self.precision is None else mixed

    def mean_of(
        self, values: Float[Tensor, "member width"], x: Items, y: Items
    ) -> Float[Tensor, "batch width"]:
        """The posterior mean of anything that each latent has, given these examples."""
        parts = (self.log_likelihoods(*each).softmax(-1) for each in self.in_parts(x, y))
        return torch.cat([weights @ values.double() for weights in parts]).to(values)

    def answers(self, x: Items, y: Items, n_context: int) -> Means:
        """To the inputs after the first `n_context`."""
        fit = self.log_likelihoods(x[:, :n_context], y[:, :n_context])
        if not (self.task.queries_follow_context and torch.equal(x[:, 1:], y[:, :-1])):
            return self.mix(fit.softmax(-1), x[:, n_context:])
        answers = []
        for place in range(n_context, x.shape[1]):  # each query shows the answer to the last
            answers.append(self.mix(fit.softmax(-1), x[:, place, None]))
            fit = fit + self.log_likelihoods(x[:, place, None], y[:, place, None])
        return torch.cat(answers, dim=1)

    def in_parts(self, x: Items, y: Items) -> Iterator[tuple[Items, Items]]:
        size = max(1, _WEIGHTS_AT_ONCE // self.pool.size)
        return zip(x.split(size), y.split(size), strict=True)

    def _trial(self, shift: int) -> tuple[Items, Outputs, Latents]:
        """What one stream gives when each episode has the latents of `shift` episodes before."""
        length = max(1, length_range(self.task.n_context).middle)
        batch = max(256, _TRIAL_VALUES // (length * self.task.y.width))
        draw = Draw(seeded_generator(0, "train"), "train")
        latents = {name: z.roll(shift, 0) for name, z in self.pool.sample(batch, draw).items()}
        with defaults_for(type(self.task)):
            return *self.task.sample_examples(batch, length, 1, latents, draw), latents

    def _decoded(self, x: Items, latents: Latents) -> Means:
        return as_means(self.task.decode(x, latents), self.task.y)

    def _over_pool(self, x: Items) -> Iterator[tuple[slice, Float[Tensor, "member batch n d"]]]:
        items, size = x.flatten(0, 1), self.pool.size
        step = max(1, _VALUES_AT_ONCE // (len(items) * max(self.task.x.size, self.task.y.width)))
        for start in range(0, size, step):
            members = slice(start, min(start + step, size))
            latents = {name: each[members] for name, each in self.pool.latents.items()}
            repeated = items.expand(members.stop - start, *items.shape).contiguous()
            yield members, self.means(repeated, latents).unflatten(1, x.shape[:2])


def pool_answers(task: TaskDefinition, episodes: Episodes) -> Means | None:
    """The best possible answers to episodes of the pool's latents, where they can be computed."""
    x = episodes.extras.get(DRAWN_INPUTS) if is_rendered(task) else episodes.x
    if x is None or not (posterior := PoolPosterior.of(task)).is_affordable(episodes):
        return None
    # The episodes may have lost their context since they were drawn.
    x = torch.cat([x[:, : episodes.n_context], x[:, -episodes.n_query :]], dim=1)
    right = task.y.encode(episodes.y_query)
    parts = posterior.in_parts(x, episodes.y)
    answers = torch.cat([posterior.answers(*each, episodes.n_context) for each in parts]).to(right)
    means = answers.exp() if isinstance(task.y, Categorical) else answers
    # Whatever the likelihood is, nothing beats answers that are all right.
    is_perfect = (means - right).abs().max() <= _ROUNDING * right.abs().max()
    return answers if is_perfect or not posterior.doubt else None


def _can_decode(task: TaskDefinition) -> bool:
    has_classes = any(isinstance(each, Categorical) for each in task.latents.values())
    return not (type(task).decode is TaskDefinition.decode or has_classes or is_rendered(task))


def _could_give(probabilities: Means, seen: Means) -> bool:
    """Whether the labels are as surprising as these probabilities expect them to be."""
    if (seen * (probabilities == 0)).any():
        return False
    logs = probabilities.clamp(min=_LEAST_PROBABILITY).log().double()
    excess = ((seen - probabilities) * logs).sum((1, 2))
    return bool(excess.mean().abs() <= 5 * excess.std() / math.sqrt(len(excess)) + 1e-4)


def _is_normal(noise: Float[Tensor, "batch n size"]) -> bool:
    if not noise.numel():
        return True
    standard = noise / noise.square().mean((0, 1)).sqrt()
    # Independent normal values have a fourth moment of 3, and their sums a known variance.
    peakedness = standard.pow(4).mean() / 3
    dependence = standard.flatten(1).sum(1).square().mean() / standard[0].numel()
    slack = 0.1 + 4 * math.sqrt(2 / len(noise))
    return bool(abs(peakedness - 1) < slack and abs(dependence - 1) < slack)
