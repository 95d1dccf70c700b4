"""Fu et al.'s hand-built transformer, in the shared blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import usual_defaults
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Continuous, Variable
from factorlens.models.native.gpt2 import GPT2Config, GPT2Model, with_max_context
from factorlens.models.native.voting_weights import Construction
from factorlens.models.nn.tokens import Tokens

FactorValues = Int[Tensor, "batch n_items n_factors"]


@dataclass(kw_only=True)
class ConstructedConfig(GPT2Config):
    """The task and `max_context` decide its dimensions.

    Attributes:
        reader: A function from episodes to their items' factor values, such as `Probe.reader`
            gives. Without it the model is told the true values: a perfect in-weights component.
    """

    reader: Callable[[Episodes], FactorValues] | None = field(default=None, repr=False)
    act_fn: str = "relu"

    normalization_type: ClassVar[None] = None
    softmax: ClassVar[bool] = False

    @classmethod
    def fill_in(
        cls, task: Task, preset: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        if fixed := sorted(overrides.keys() - {"seed", "max_context", "reader"}):
            raise ValueError(
                f"The construction fixes {fixed[0]}. It takes only max_context and reader."
            )
        if overrides.get("reader") is not None and not callable(overrides["reader"]):
            raise TypeError("reader must be a function of episodes, such as probe.reader(model).")
        chosen = with_max_context(task, overrides)
        length = check_count("max_context", chosen["max_context"], at_least=0)
        return {**chosen, **_plan(task, length).dimensions}

    def to_dict(self) -> dict[str, Any]:
        if self.reader is not None:
            raise TypeError(
                "A file cannot hold a constructed model's reader. Save the probe and the model "
                "that it reads, and make the constructed model again from those."
            )
        return {name: value for name, value in super().to_dict().items() if name != "reader"}


class ConstructedModel(GPT2Model):
    """Three layers without softmax or normalisation, whose outputs count each label's votes."""

    kind = "constructed"
    _config_class = ConstructedConfig
    _sizes: ClassVar[dict[str, dict[str, Any]]] = {"small": {}, "paper": {}}
    cfg: ConstructedConfig

    def __init__(self, cfg: ConstructedConfig, task: Task, *, by_hand: bool = True) -> None:
        super().__init__(cfg, task)
        self._factors = dict(task.factors)
        self._plan = _plan(task, cfg.max_context)
        self._x_is_one_hots = self._has_one_hot_items(task)
        if by_hand:
            with torch.no_grad():
                self._plan.write(dict(self.named_parameters()))

    @property
    def slices(self) -> dict[str, slice]:
        """The named parts of the residual stream. `docs/construction.md` describes them."""
        return dict(self._plan.slices)

    def untrained(self, seed: int) -> Self:
        with usual_defaults():
            fresh = type(self)(replace(self.cfg, seed=seed), self.task, by_hand=False)
        fresh._set_ablation(self.ablation)
        return fresh.to(self.embed.W_E)

    def _x_read(self) -> Variable:
        return Continuous(sum(variable.width for variable in self.task.factors.values()))

    def _check_latents(self, task: Task) -> None:
        if list(task.factors.items()) != list(self._factors.items()):
            raise ValueError(
                f"The model is built around the factors {self._factors}, but {task} has "
                f"{task.factors}. Make the model for this task."
            )

    def _encode(self, episodes: Episodes, *, check_values: bool) -> Tokens:
        if self.cfg.reader is not None or not self._x_is_one_hots:
            told = self._one_hots(self._values(episodes, check_values)).to(episodes.device)
            n = episodes.n_context
            episodes = replace(episodes, x_context=told[:, :n], x_query=told[:, n:])
        elif check_values and ((episodes.x != 0) & (episodes.x != 1)).any():
            raise ValueError(
                "This model was made for one-hot items, and these are not. Make it for their task."
            )
        return super()._encode(episodes, check_values=check_values)

    def _values(self, episodes: Episodes, check_values: bool) -> dict[str, Int[Tensor, "batch n"]]:
        values, shape = (
            dict(episodes.factors),
            (len(episodes), episodes.n_context + episodes.n_query),
        )
        if self.cfg.reader is not None:
            read = self.cfg.reader(episodes)
            Categorical(2, len(self._factors)).check_shape("The reader's result", read, shape)
            values = dict(zip(self._factors, read.unbind(-1), strict=True))
        for name, variable in self._factors.items():
            if name not in values:
                raise ValueError(f"This model is told the factors, but the episodes lack {name!r}.")
            if check_values:
                variable.check_values(f"The factor {name!r}", values[name])
        return values

    def _one_hots(self, values: Mapping[str, Int[Tensor, "batch n"]]) -> Float[Tensor, "batch n d"]:
        return torch.cat([each.encode(values[name]) for name, each in self._factors.items()], -1)

    def _has_one_hot_items(self, task: Task) -> bool:
        """Such items are read as they are, so that changing an episode's x takes effect."""
        if task.x != self._x_read():
            return False
        trial = task.sample(8, split="validation", seed=0)
        return torch.equal(trial.x, self._one_hots(trial.factors))


def _plan(task: Task, max_context: int) -> Construction:
    variables = [task.y, *task.factors.values()]
    if not task.factors or not all(isinstance(v, Categorical) and not v.shape for v in variables):
        raise ValueError(
            "The constructed model needs one class label and categorical item factors, as "
            f"hidden_factor has. {type(task).__name__} has {task.y} and {dict(task.factors)}."
        )
    return Construction([each.width for each in variables[1:]], task.y.width, max_context)
