"""What the author of a task declares and writes, and the checks that find mistakes in it."""

import inspect
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Shaped
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.core.algorithms import Algorithm
from factorlens.core.checks import check_count, check_name, check_positive
from factorlens.core.episode_plot import plot_examples
from factorlens.core.episodes import ContextLength, Episodes, length_range
from factorlens.core.randomness import Draw, defaults_for
from factorlens.core.variables import (
    Categorical,
    Continuous,
    Declared,
    Flat,
    Latents,
    Opaque,
    Scores,
    Values,
    Variable,
)

Items = Shaped[Tensor, "batch n ..."]
Outputs = Shaped[Tensor, "batch n ..."]
Predictions = Float[Tensor, "batch n d_out"]
QueryScores = Float[Tensor, "batch n_query"]

_MOST_STEPS = 10**8  # the history has a row for each
_MOST_NUMBERS = 2**26  # in one value, which then takes 256 MB


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How to train.

    Attributes:
        steps: The number of updates.
        batch_size: Episodes an update.
        optimizer: `"adamw"`, or `"muon"` for Muon on the hidden matrices and AdamW on the rest.
        lr: The peak learning rate.
        schedule: After warm-up, `"cosine"` decays the rate to zero and `"constant"` holds it.
        warmup_steps: The length of the linear warm-up, which never exceeds a tenth of the run.
        betas: Adam's decay rates. The first is Muon's momentum too.
        weight_decay: Decoupled weight decay, on every parameter.
        clip_norm: The largest gradient norm, or `None` for no clipping.
    """

    steps: int = 1500
    batch_size: int = 64
    optimizer: str = "adamw"
    lr: float = 2e-3
    schedule: str = "cosine"
    warmup_steps: int = 150
    betas: tuple[float, float] = (0.9, 0.98)
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0

    def __post_init__(self) -> None:
        check_count("steps", self.steps, at_most=_MOST_STEPS)
        check_count("batch_size", self.batch_size)
        check_count("warmup_steps", self.warmup_steps, at_least=0)
        check_positive("lr", self.lr)
        check_positive("weight_decay", self.weight_decay, or_zero=True)
        check_name("optimizer", self.optimizer, ("adamw", "muon"))
        check_name("schedule", self.schedule, ("cosine", "constant"))
        if self.clip_norm is not None:
            check_positive("clip_norm", self.clip_norm)

    def _rate_at(self, step: int) -> float:
        """The learning rate of an update, counted from 0."""
        warmup = min(self.warmup_steps, self.steps // 10)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        if self.schedule == "constant":
            return self.lr
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2


def copied(value: Any) -> Any:
    """Of a container, so that the caller's later changes to it are not recorded."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return {key: copied(item) for key, item in value.items()} if type(value) is dict else value


class _RecordsOptions(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(partial(cls.__init__, None))  # type: ignore[misc]
        starred = {each.kind.name: name for name, each in signature.parameters.items()}
        for name in () if "VAR_KEYWORD" in starred else kwargs:
            check_name(f"{cls.__name__} option", name, signature.parameters)
        with defaults_for(cls):
            task = super().__call__(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()  # so that a saved task outlives a change of default
        options = dict(bound.arguments)
        options.update(options.pop(starred.get("VAR_KEYWORD", ""), {}))
        if (more := starred.get("VAR_POSITIONAL")) and not options[more]:
            del options[more]
        vars(task)["_options"] = copied(options)  # a task may be a frozen dataclass
        vars(task)["_caches"] = frozenset(
            name
            for name, value in vars(task).items()
            if name[0] == "_" and "cache" in name
            if isinstance(value, dict | list | set | None) and not value
        )
        task._check_declaration()
        return task


def _for_queries(score: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(score)
    def of_queries(
        self: Any, predictions: Tensor, episodes: Episodes, *more: Any, **named: Any
    ) -> Tensor:
        return score(self, predictions[:, -episodes.n_query :], episodes, *more, **named)

    vars(of_queries)["_takes_queries"] = True
    return of_queries


class TaskDefinition(metaclass=_RecordsOptions):
    """The half of `Task` that a subclass fills in, and that the sampling steps call."""

    latents: Mapping[str, Variable | Opaque]
    x: Variable
    y: Variable
    factors: Mapping[str, Variable] = {}
    n_context: ContextLength = 16
    swap_together: Sequence[Sequence[str]] = ()
    queries_follow_context: bool = False
    has_ood_split: bool = False
    fit_split: str = "train"
    metric: str | None = None
    training: TrainingSettings = TrainingSettings()
    training_queries: int | None = None
    reference_name: str = "reference"
    why_no_g: str | None = None
    why_no_latents: str | None = None

    _options: dict[str, Any]  # fixed once the task is made, so that they always describe it
    _caches: frozenset[str]  # attributes that do not count among its contents
    _data_options: tuple[str, ...] = ()  # those that only say where its data came from

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(cls.score, "_takes_queries"):
            cls.score = _for_queries(cls.score)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_options", ()):
            raise AttributeError(
                f"{name} is fixed once a {type(self).__name__} is made. "
                f"Use .replace({name}=...) to get a changed copy."
            )
        super().__setattr__(name, value)

    # What a subclass writes

    @abstractmethod
    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        """One value of every latent for each episode."""

    def sample_inputs(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Items:
        """Independent inputs, where `shape` is `(batch, n)`."""
        raise NotImplementedError(f"{type(self).__name__} needs sample_inputs or sample_examples.")

    def g(self, x: Items, latents: Latents) -> Outputs:
        """The noise-free output for each input."""
        reason = self.why_no_g or "it does not define one"
        raise NotImplementedError(f"{type(self).__name__} has no g(x, latents): {reason}.")

    # What a subclass may write

    def sample_queries(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Items:
        """The queries' inputs, if they are drawn differently from the context's."""
        return self.sample_inputs(shape, latents, draw)

    def sample_outputs(self, x: Items, latents: Latents, draw: Draw) -> Outputs:
        """The observed outputs. Override it to add noise to `g`."""
        return self.g(x, latents)

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: Latents, draw: Draw
    ) -> tuple[Items, Outputs]:
        """All inputs and outputs, queries last. Override it if examples depend on each other."""
        context = self.sample_inputs((batch, n_context), latents, draw)
        x = torch.cat([context, self.sample_queries((batch, n_query), latents, draw)], dim=1)
        return x, self.sample_outputs(x, latents, draw)

    def render(self, x: Items, draw: Draw) -> Shaped[Tensor, "batch n ..."]:
        """What the model sees of the drawn inputs, such as an image of them. `g` gets them raw."""
        return x

    def item_factors(self, x: Items) -> Mapping[str, Shaped[Tensor, "batch n ..."]]:
        """The value of each of `factors`, for the drawn inputs."""
        return {}

    def extras(self, x: Items, n_query: int, latents: Latents, draw: Draw) -> Mapping[str, Any]:
        """The contents of `Episodes.extras`. The last `n_query` inputs are the queries."""
        return {}

    def in_split(self, latents: Latents, split: str) -> Bool[Tensor, " batch"] | None:
        """For a task that holds some latents out, which of these belong to the split.

        Counterfactuals use it, so that swapping one latent does not leave the split.
        """
        return None

    def decode(self, x: Items, latents: Latents) -> Predictions:
        """A differentiable g in the form of predictions, for the `known_decoder` model.

        It gets the inputs as the model sees them, and categorical latents as probabilities on a
        last axis. By default it is `g`, where y and every latent are continuous.
        """
        continuous = all(isinstance(each, Continuous) for each in (self.y, *self.latents.values()))
        if not continuous or is_rendered(self):
            raise NotImplementedError(f"{type(self).__name__} does not define decode(x, latents)")
        return self.y.encode(self.g(x, latents))

    def decoder_loss(self, latents: Latents, episodes: Episodes) -> Float[Tensor, ""] | None:
        """What `known_decoder` trains on, if not `loss`. It gets the latents as `decode` does.

        Write it where `decode` averages values over classes, since wrong classes can have the
        right mean.
        """
        return None

    def scored_outputs(self, episodes: Episodes) -> Bool[Tensor, "batch n_items d_out"] | None:
        """If only some components of a continuous y count in losses and scores, which ones."""
        return None

    def draw_episode(self, episode: Episodes, ax: Axes) -> None:
        """How `plot` shows one episode, which is on the CPU."""
        plot_examples(self.x, self.y, episode, ax)

    def posterior(self, episodes: Episodes) -> Latents:
        """Exact posterior means, or class probabilities on a last axis, of any of the latents."""
        return {}

    def reference(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """A known good answer from the context alone, in the form of a model's predictions."""
        return None

    def context_free(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"] | None:
        """The best answer that ignores the context. Without it, analyses fit one."""
        return None

    def algorithms(self) -> Sequence[Algorithm]:
        """The usual candidates for `compare`, which adds the reference and a pool's posterior."""
        return ()

    def fitted_tensors(self) -> Mapping[str, Tensor]:
        """What the task has fitted and could not fit again exactly. It is saved with models."""
        return {}

    def with_fitted_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """This task as it was when `fitted_tensors` gave these. `load` calls it."""
        return self

    def loss(self, predictions: Predictions, episodes: Episodes) -> Float[Tensor, ""]:
        """The training loss, for predictions of the last `n` examples."""
        return self._over_scored(self.y.loss, predictions, episodes).mean()

    def score(self, predictions: Predictions, episodes: Episodes) -> QueryScores:
        """For each query, the squared error or whether the class is right. See `metric`.

        A causal model's answers to the examples are dropped, also before an override gets them.
        """
        return self._over_scored(self.y.score, predictions, episodes)

    @property
    def allows_bf16(self) -> bool:
        """Whether training may use bfloat16, whose three digits are too few for a regression."""
        return isinstance(self.y, Categorical)

    # What only the built-in tasks write

    def _data_digest(self) -> str | None:
        """Of the data as it was read. It stands for `_data_options` wherever tasks are compared."""
        return None

    def _data_tensors(self) -> Mapping[str, Tensor]:
        """The data to save with a model. Empty if there is none, or too much."""
        return {}

    @classmethod
    def _from_data(cls, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """From saved options and `_data_tensors`, without opening a file."""
        raise TypeError(f"{cls.__name__} saves no data")

    @classmethod
    def _from_options(cls, options: Mapping[str, Any]) -> Self:
        """From a record with no digest of any data, which is all that earlier releases saved."""
        return cls(**options)

    def _encoded_answers(self, x: Items, latents: Latents) -> Predictions:
        """The right answer to each input, were it the only query."""
        return self.y.encode(self.g(x, latents))

    def _over_scored(
        self, measure: Callable[[Flat, Values], Scores], predictions: Flat, episodes: Episodes
    ) -> Scores:
        """A mean over the components of the last `n` outputs, leaving out the unscored ones."""
        last = slice(-predictions.shape[1], None)
        targets, scored = episodes.y[:, last], self.scored_outputs(episodes)
        if scored is None:
            return measure(predictions, targets)
        without_errors = predictions.where(scored[:, last], self.y.encode(targets))
        return measure(without_errors, targets) / scored[:, last].float().mean(-1)


def is_rendered(task: TaskDefinition) -> bool:
    return type(task).render is not TaskDefinition.render


def check_declaration(task: TaskDefinition, *, own_score: bool) -> None:
    who = type(task).__name__
    for name, kind in (("latents", Mapping), ("x", Variable), ("y", Variable)):
        if not isinstance(getattr(task, name, None), kind):
            raise TypeError(
                f"{who} must declare `{name}`, as in latents = {{'w': fl.Continuous(2)}}, "
                "x = fl.Continuous(2) and y = fl.Categorical(3)."
            )
    for name, variable in (*task.latents.items(), *task.factors.items()):
        if not isinstance(variable, Variable | Opaque):
            raise TypeError(f"{who} must declare {name!r} as a variable, got {variable!r}.")
        if isinstance(variable, Variable):
            check_count(f"The size of {who}'s {name!r}", variable.size, at_most=_MOST_NUMBERS)
    for name, variable in (("x", task.x), ("y", task.y)):
        check_count(f"The width of {who}'s {name}", variable.width, at_most=_MOST_NUMBERS)
    if shared := task.latents.keys() & task.factors.keys():
        raise ValueError(f"{who} has both a latent and a factor named {min(shared)!r}.")
    grouped = [name for group in task.swap_together for name in group]
    is_flat = any(isinstance(group, str) for group in task.swap_together)
    if is_flat or len(set(grouped)) < len(grouped):
        raise ValueError(
            f"{who}.swap_together must be a list of groups that share no latent, such as "
            f"[('a', 'b')]; got {task.swap_together!r}."
        )
    for name in grouped:
        check_name("latent in swap_together", name, task.latents)
    if own_score != (task.metric is not None) and task.metric != task.y.metric:
        raise TypeError(
            f"{who} must override `score` and name it in `metric`, or do neither. Set metric = "
            f"{task.y.metric!r} if the score still is that, and otherwise a name of your own."
        )
    check_name("fit_split", task.fit_split, ("train", "validation"))
    length_range(task.n_context)


def check_shapes(what: str, declared: Declared, drawn: Latents, lead: Sequence[int]) -> None:
    if not isinstance(drawn, Mapping) or drawn.keys() != declared.keys():
        found = list(drawn) if isinstance(drawn, Mapping) else f"a {type(drawn).__name__}"
        raise ValueError(f"{what}s must be a dict with keys {list(declared)}, got {found}.")
    for name, variable in declared.items():
        if isinstance(variable, Variable):
            variable.check_shape(f"{what} {name!r}", drawn[name], lead)
        elif not isinstance(drawn[name], Tensor):
            raise TypeError(
                f"{what} {name!r} must be one tensor, got {type(drawn[name]).__name__}. Declare "
                "a latent for each tensor, and group them in swap_together."
            )


def check_leaves_arguments(task: TaskDefinition, x: Tensor, latents: Latents, draw: Draw) -> None:
    """A method that writes into x would put its answers into the model's input."""
    calls: dict[str, Callable[[Tensor, Latents], object]] = {
        "g": task.g,
        "sample_outputs": lambda x, latents: task.sample_outputs(x, latents, draw),
        "render": lambda x, latents: task.render(x, draw),
    }
    for name, call in calls.items():
        own_x, own = x.clone(), {key: value.clone() for key, value in latents.items()}
        with suppress(NotImplementedError):
            call(own_x, own)
        if not _are_equal([x, *latents.values()], [own_x, *(own[key] for key in latents)]):
            raise RuntimeError(
                f"{type(task).__name__}.{name} changes its arguments in place, which would "
                "corrupt the episodes. Write `x = x * a` for `x *= a`, or clone them first."
            )


def check_trials(task: TaskDefinition, first: Episodes, second: Episodes) -> None:
    """Two draws from one seed must hold valid values, and the same ones."""
    who, declared = type(task).__name__, {**task.latents, **task.factors}
    task.x.check_values(f"{who}'s x", first.x)
    task.y.check_values(f"{who}'s y", first.y)
    for name, values in {**first.latents, **first.factors}.items():
        if isinstance(variable := declared[name], Variable):
            variable.check_values(f"{who}'s {name!r}", values)
    draws = ([each.x, each.y, *each.latents.values()] for each in (first, second))
    if not _are_equal(*draws):
        raise RuntimeError(
            f"{who} drew different episodes from one seed, so it probably uses global random "
            "state. Use draw.normal, draw.uniform or draw.integers, or pass draw.generator."
        )


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in pairs)
