"""Fu et al.'s hand-built transformer (their Proposition 5.3), arranged to be exact in float32.

A factor survives if, among the examples so far, equal values and equal labels coincide. A label
gets a vote for each example that has it and each surviving factor on which that example matches
the query. Appendix E cannot be built as printed; `docs/construction.md` says why.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Continuous
from factorlens.models.native.causal import GPT2Config, GPT2Model, with_max_context
from factorlens.models.native.tokens import N_FLAGS, Tokenizer, Tokens
from factorlens.models.nn.config import Fields, Sizes

FactorValues = Int[Tensor, "batch n_items n_factors"]
ByFactor = Mapping[str, Int[Tensor, "batch n_items"]]
Weights = dict[str, Float[Tensor, "..."]]
Columns = Float[Tensor, "d_model width"]

WORD_BITS = 16  # sums of signed 16-bit words stay far inside float32's 24 exact bits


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
    def fill_in(cls, task: Task, preset: Fields, overrides: Fields) -> Fields:
        if fixed := sorted(overrides.keys() - {"seed", "max_context", "reader"}):
            raise ValueError(
                f"The construction fixes {fixed[0]}. It takes only max_context and reader."
            )
        if overrides.get("reader") is not None and not callable(overrides["reader"]):
            raise TypeError("reader must be a function of episodes, such as probe.reader(model).")
        chosen = with_max_context(task, overrides)
        length = check_count("max_context", chosen["max_context"], at_least=0)
        return {**chosen, **Construction(task, length).dimensions}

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
    _sizes: ClassVar[Sizes] = {"small": {}, "paper": {}}
    cfg: ConstructedConfig

    def __init__(self, cfg: ConstructedConfig, task: Task, *, by_hand: bool = True) -> None:
        super().__init__(cfg, task)
        self._factors = dict(task.factors)
        self._plan = Construction(task, cfg.max_context)
        self._x_is_one_hots = self._has_one_hot_items(task)
        if by_hand:
            with torch.no_grad():
                self._plan.write(dict(self.named_parameters()))

    @property
    def slices(self) -> dict[str, slice]:
        """The named parts of the residual stream. `docs/construction.md` describes them."""
        return dict(self._plan.slices)

    def _random_twin(self, cfg: ConstructedConfig) -> Self:
        return type(self)(cfg, self.task, by_hand=False)

    def _make_tokenizer(self) -> Tokenizer:
        one_hots = Continuous(sum(variable.width for variable in self.task.factors.values()))
        return Tokenizer(one_hots, self.task.y, interleaved=True, latents={})

    def _built_around(self, task: Task) -> Mapping[str, object]:
        return task.factors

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

    def _values(self, episodes: Episodes, check_values: bool) -> ByFactor:
        values, shape = episodes.factors, (len(episodes), episodes.n_context + episodes.n_query)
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

    def _one_hots(self, values: ByFactor) -> Float[Tensor, "batch n d"]:
        return torch.cat([each.encode(values[name]) for name, each in self._factors.items()], -1)

    def _has_one_hot_items(self, task: Task) -> bool:
        """Such items are read as they are, so that changing an episode's x takes effect."""
        if task.x != self._tokenizer.x:
            return False
        trial = task.sample(8, split="validation", seed=0)
        return torch.equal(trial.x, self._one_hots(trial.factors))


class Construction:
    """The dimensions and the weights for a task."""

    def __init__(self, task: Task, max_context: int) -> None:
        variables = [task.y, *task.factors.values()]
        are_classes = all(isinstance(each, Categorical) and not each.shape for each in variables)
        if not (task.factors and are_classes):
            raise ValueError(
                "The constructed model needs one class label and categorical item factors, as "
                f"hidden_factor has. {type(task).__name__} has {task.y} and {dict(task.factors)}."
            )
        self.n_labels, *self.factor_sizes = (each.width for each in variables)
        self.n_factors, self.max_context = len(task.factors), max_context
        self.n_words = max(1, math.ceil(max_context / WORD_BITS))
        widths = {
            "factors": sum(self.factor_sizes),
            "label": self.n_labels,
            "position": 2 * max_context + 1,
            "copied_factors": sum(self.factor_sizes),
            "difference": self.n_factors * self.n_words,
            "mismatch": self.n_factors,
            "factor_votes": self.n_factors * self.n_labels,
            "total_mismatch": self.n_factors,
            "survives": self.n_factors,
            "votes": self.n_labels,
        }
        ends = zip(widths.items(), accumulate(widths.values()), strict=True)
        self.slices = {name: slice(end - width, end) for (name, width), end in ends}
        widest = max(self.factor_sizes) + self.n_labels
        self.dimensions = {
            "n_layers": 3,
            "d_model": self.slices["votes"].stop,
            "n_heads": self.n_factors + 1,
            "d_head": max(max_context, widest, self.n_factors, self.n_words),
            "d_mlp": self.n_factors * max(2 * self.n_words, self.n_labels + 1),
        }

    def write(self, weights: Weights) -> None:
        """Set a model's parameters, by their names, in place."""
        for weight in weights.values():
            weight.zero_()
        told = torch.cat([self._reader("factors"), self._reader("label")], dim=1)
        weights["embed.W_E"][N_FLAGS:] = told.T
        weights["pos_embed.W_pos"][:] = self._reader("position").T
        weights["unembed.W_U"][:] = self._reader("votes")
        for layer, write_layer in enumerate((self._copy, self._compare, self._vote)):
            prefix = f"blocks.{layer}."
            own = {n.rpartition(".")[2]: w for n, w in weights.items() if n.startswith(prefix)}
            write_layer(own)

    def _copy(self, block: Weights) -> None:
        """Each label token takes the factors of the item before it."""
        position = self._reader("position")
        pairs = zip(self._by_value("factors"), self._by_value("copied_factors"), strict=True)
        for head, (source, target) in enumerate(pairs):
            _set_head(block, head, position[:, 1::2], position[:, :-1:2], source, target)

    def _compare(self, block: Weights) -> None:
        """Sum (same value - same label) * 2^example. That is zero only if every term is."""
        label, example = self._reader("label"), torch.arange(self.max_context)
        code = torch.zeros(self.max_context, self.n_words)
        code[example, example // WORD_BITS] = 2.0 ** (example % WORD_BITS)
        coded = self._reader("position")[:, 1::2] @ code
        difference = self._reader("difference")
        values, targets = self._by_value("copied_factors"), difference.split(self.n_words, 1)
        for head, (value, target) in enumerate(zip(values, targets, strict=True)):
            query, key = torch.cat([value, label], dim=1), torch.cat([value, -label], dim=1)
            _set_head(block, head, query, key, coded, target)
        mismatch = self._reader("mismatch").repeat_interleave(self.n_words, dim=1)
        _set_mlp(block, torch.cat([difference, -difference], dim=1), mismatch.repeat(1, 2))

    def _vote(self, block: Weights) -> None:
        """Collect each factor's votes, and drop those of any factor with a mismatch."""
        factor_votes, total = self._reader("factor_votes"), self._reader("total_mismatch")
        targets = factor_votes.split(self.n_labels, dim=1)
        queries, keys = self._by_value("factors"), self._by_value("copied_factors")
        for head, (query, key, target) in enumerate(zip(queries, keys, targets, strict=True)):
            _set_head(block, head, query, key, self._reader("label"), target)
        nothing, last = total[:, :0], self.n_factors
        _set_head(block, last, nothing, nothing, self._reader("mismatch"), total)
        block["b_Q"][last, 0] = block["b_K"][last, 0] = 1.0  # every score is 1

        # One mismatch outweighs the most votes that a label can have.
        gated = factor_votes - self.max_context * total.repeat_interleave(self.n_labels, dim=1)
        votes = self._reader("votes").repeat(1, self.n_factors)
        inputs = torch.cat([-total, gated], dim=1)
        _set_mlp(block, inputs, torch.cat([self._reader("survives"), votes], dim=1))
        block["b_in"][: self.n_factors] = 1.0

    def _reader(self, name: str) -> Columns:
        """The matrix that takes a slice out of the residual stream. Its transpose writes there."""
        return torch.eye(self.slices["votes"].stop)[:, self.slices[name]]

    def _by_value(self, name: str) -> Sequence[Columns]:
        return list(self._reader(name).split(self.factor_sizes, dim=1))


def _set_head(block: Weights, head: int, q: Columns, k: Columns, v: Columns, out: Columns) -> None:
    for name, matrix in (("W_Q", q), ("W_K", k), ("W_V", v)):
        block[name][head, :, : matrix.shape[1]] = matrix
    block["W_O"][head, : out.shape[1]] = out.T


def _set_mlp(block: Weights, inputs: Columns, targets: Columns) -> None:
    block["W_in"][:, : inputs.shape[1]] = inputs
    block["W_out"][: targets.shape[1]] = targets.T
