"""Lists of pairs, such as countries and capitals. The latent is which list an episode is from."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import factorlens as fl

from .._support.options import check_choice, check_count, check_share
from .held_out import SPLITS, assign_splits
from .input_pools import Pools
from .pair_lists import read_pairs
from .pair_plot import draw_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_USUAL_LENGTH = 5
_MOST_RELATIONS = 256
_LEAST_GIVEAWAY = 0.1  # of the way from chance to certainty
_TIE_BREAK = 1e-6

Inputs = Int[Tensor, "batch n"]


class _Tables(NamedTuple):
    answers: Int[Tensor, "relation input"]
    splits: Bool[Tensor, "split input"]
    swaps: Bool[Tensor, "relation relation"]
    pools: Pools

    def to(self, device: torch.device) -> "_Tables":
        pools = Pools(*(each.to(device) for each in self.pools))
        return _Tables(
            self.answers.to(device), self.splits.to(device), self.swaps.to(device), pools
        )


class TextRelations(fl.TextTask):
    """Given an input, answer with its partner in the list that the context's pairs are from.

    The latent `relation` numbers the lists in the order given. A context's pairs are from the
    training split, and the query is from the split asked for. No input comes twice in a context,
    and the query is not among them.

    Args:
        relations: The lists by name. Each is a list of `(input, answer)` pairs, or the path of a
            JSON or CSV file. One list alone will do, and so will a list of paths.
        n_context: The context length, or the shortest and the longest. By default 5, or as many as
            the shortest list allows.
        held_out: The share of the inputs that is kept for validation and test, half each. With 0,
            every split has them all.
        split_seed: Fixes which inputs those are.

    Attributes:
        inputs: The text of each class of x.
        labels: The text of each class of y.
    """

    reference_name = "Bayes"

    def __init__(
        self,
        *,
        relations: Any,
        n_context: fl.ContextLength | None = None,
        held_out: float = 0.4,
        split_seed: int = 0,
    ) -> None:
        lists = {name: dict(read_pairs(name, own)) for name, own in _by_name(relations).items()}
        if check_share("held_out", held_out) == 1:
            raise ValueError("held_out=1 leaves no pairs for the contexts. Make it smaller.")
        self._names, self._holds_out = tuple(lists), held_out > 0
        self.inputs = tuple(sorted({x for pairs in lists.values() for x in pairs}))
        self.labels = tuple(sorted({y for pairs in lists.values() for y in pairs.values()}))
        self.latents = {"relation": fl.Categorical(max(2, len(lists)))}
        self.class_names = {"relation": self._names}
        self.x, self.y = (
            fl.Categorical(max(2, len(self.inputs))),
            fl.Categorical(len(self.labels) + 1),
        )

        numbers = {label: number for number, label in enumerate(self.labels)}
        answers = torch.tensor(
            [
                [numbers.get(own.get(x, ""), len(numbers)) for x in self.inputs]
                for own in lists.values()
            ]
        )
        seed = check_count("split_seed", split_seed, at_least=0)
        assigned = torch.tensor(assign_splits(self.inputs, list(lists.values()), held_out, seed))
        splits = (assigned == torch.arange(len(SPLITS))[:, None]) | (not self._holds_out)
        pools = Pools.of(has := answers < len(numbers), splits)
        self._sizes = pools.sizes.diagonal().T
        fewest = int(self._sizes[:, 0].min())
        self.n_context = max(1, min(_USUAL_LENGTH, fewest - 1)) if n_context is None else n_context
        longest = self.n_context if isinstance(self.n_context, int) else max(self.n_context)
        self._check_sizes(check_count("n_context", longest, at_least=0) + 1)
        swaps = (pools.sizes[..., 0] > longest) & (pools.sizes > 0).all(-1)
        swaps.diagonal().copy_(swaps.sum(1) > 1)
        self._fewest_shared = int(pools.sizes[..., 0][swaps].min()) if swaps.any() else None
        self._by_device = {torch.device("cpu"): _Tables(answers, splits, swaps, pools)}
        self.why_no_counterfactuals = self._why_no_swaps(pools, longest)
        self.giveaway = _giveaway(has)
        if self.giveaway:
            warnings.warn(self.giveaway, stacklevel=4)

    def pairs(self, relation: str, split: str | None = None) -> list[tuple[str, str]]:
        """A relation's pairs as they were read, or those whose inputs are a split's queries."""
        tables = self._tables(torch.device("cpu"))
        answers = tables.answers[self._names.index(check_choice("relation", relation, self._names))]
        kept = answers < len(self.labels)
        if split is not None:
            kept &= tables.splits[SPLITS.index(check_choice("split", split, SPLITS))]
        return [
            (self.inputs[x], self.labels[int(answers[x])]) for x in kept.nonzero()[:, 0].tolist()
        ]

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        self.x.check_shape("These episodes' x", episodes.x, episodes.x.shape[:2])
        self.x.check_values("These episodes' x", episodes.x)
        return [[self.inputs[x] for x in row] for row in episodes.x.tolist()]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"relation": draw.integers(len(self._names), batch)}

    def can_swap(self, base: fl.Latents, target: fl.Latents) -> Bool[Tensor, " batch"]:
        return self._tables(base["relation"].device).swaps[base["relation"], target["relation"]]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Inputs, Int[Tensor, "batch n"]]:
        pools, own = self._tables(draw.device).pools, latents["relation"]
        split = SPLITS.index(draw.split) if self._holds_out else 0
        n_distinct = n_context + (0 if split else n_query)
        self._check_sizes(n_distinct)
        other = sharing = own
        if draw.counterpart is not None:
            other = draw.counterpart["relation"].where(
                self.can_swap(latents, draw.counterpart), own
            )
            sharing = other.where(pools.sizes[own, other, 0] >= n_distinct, own)
            if self._fewest_shared is not None and n_distinct > self._fewest_shared:
                self._warn_of_long_contexts(n_context)
        uniform = draw.uniform(batch, n_context + n_query)
        x = pools.draw(own, sharing, 0, uniform[:, :n_distinct], distinct=True)
        queries = pools.draw(own, other, split, uniform[:, n_distinct:], distinct=False)
        x = torch.cat([x, queries], dim=1)
        return x, self.g(x, latents)

    def g(self, x: Inputs, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        return self._tables(x.device).answers[latents["relation"][:, None], x]

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """Given the context and the first query, for one who knows the lists."""
        found = self._posteriors(episodes)[:, 0]
        return {"relation": torch.nn.functional.pad(found, (0, len(self._names) == 1))}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the posterior predictive, for one who knows the lists."""
        answers = self._tables(episodes.device).answers.T[episodes.x_query]
        # Equal predictions would all count as right, being taken for one first token.
        order = 1 - _TIE_BREAK * torch.arange(len(self._names), device=episodes.device).float()
        odds = self._posteriors(episodes) * order
        return odds.new_zeros(*odds.shape[:2], self.y.width).scatter_add_(-1, answers, odds).log_()

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        return self.reference(episodes.without_context())

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        draw_pairs(self.texts(episode)[0], self.labels, episode, ax)

    def __repr__(self) -> str:
        lists = ", ".join(f"{name!r}: <{len(self.pairs(name))} pairs>" for name in self._names)
        options = (f"{n}={v!r}" for n, v in self.options.items() if n != "relations")
        pool = super().__repr__().rpartition(")")[0].rpartition(".with_latent_pool")
        suffix = f"{pool[1]}{pool[2]})" if self._pool else ""
        return f"{type(self).__name__}(relations={{{lists}}}, {', '.join(options)}){suffix}"

    def _posteriors(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query relation"]:
        tables, n = self._tables(episodes.device), episodes.n_context
        answers, sizes = tables.answers.T, self._sizes.to(episodes.device)
        fits = (answers[episodes.x_context] == episodes.y_context[..., None]).all(1, keepdim=True)
        fits = fits & (answers[episodes.x_query] < len(self.labels))
        if not fits.any(-1).all():
            raise ValueError("No one relation explains some of these episodes.")
        # A short list is the likelier source of any inputs that it has.
        of_context = (sizes[:, :1] - torch.arange(n, device=sizes.device)).float().log().sum(1)
        split = tables.splits.T[episodes.x_query].long().argmax(-1)
        of_query = (sizes.T[split] - n * (split == 0)[..., None]).clamp(min=1).float().log()
        return (-of_context - of_query).where(fits, -torch.inf).softmax(-1)

    def _check_sizes(self, n_distinct: int) -> None:
        for name, (n_train, *n_held_out) in zip(self._names, self._sizes.tolist(), strict=True):
            if n_train < n_distinct or not all(n_held_out):
                raise ValueError(
                    f"The relation {name!r} has {n_train} pairs for training, {n_held_out[0]} for "
                    f"validation and {n_held_out[1]} for testing. These episodes need {n_distinct} "
                    "for training, and one in each other split. Add pairs, lower n_context, or "
                    "change held_out."
                )

    def _why_no_swaps(self, pools: Pools, n_context: int) -> str | None:
        if len(self._names) == 1:
            return "there is only one relation, so there is no other to change it to"
        if self._fewest_shared is not None:
            return None
        shared = pools.sizes.sum(-1) if self._holds_out else pools.sizes[..., 0].clone()
        if not (most := int(shared.fill_diagonal_(0).max())):
            return "the relations share no input, so no query has an answer under two of them"
        return (
            f"no two relations share more than {most} inputs, which is too few for contexts of "
            f"{n_context} examples and a query in each split"
        )

    def _warn_of_long_contexts(self, n_context: int) -> None:
        warnings.warn(
            f"Some relations share too few inputs for {n_context} examples, so their "
            "counterfactual contexts differ in the inputs too. To pair only relations that share "
            f"enough, make the task with n_context={n_context}.",
            stacklevel=2,
        )

    def _tables(self, device: torch.device) -> _Tables:
        if device not in self._by_device:
            with torch.inference_mode(False):
                self._by_device[device] = self._by_device[torch.device("cpu")].to(device)
        return self._by_device[device]


def _by_name(relations: Any) -> Mapping[str, Any]:
    def is_path(value: object) -> bool:
        return isinstance(value, str | os.PathLike)

    def is_word(value: object) -> bool:
        return isinstance(value, str) and not (Path(value).suffix or Path(value).exists())

    if is_path(relations):
        relations = [relations]
    if isinstance(relations, Sequence) and relations and all(map(is_path, relations)):
        paths, relations = (
            relations,
            {Path(each).name.partition(".")[0]: each for each in relations},
        )
        if len(relations) < len(paths):
            raise ValueError("Two of these files have one name. Pass a dict from names to paths.")
    if not isinstance(relations, Mapping):
        return {"relation": relations}
    if not all(isinstance(name, str) for name in relations):
        raise TypeError(f"The relations' names must be strings, got {list(relations)!r}.")
    if relations and all(is_word(each) for each in relations.values()):
        raise ValueError(
            "relations= maps each list's name to its pairs or its file, but these values name no "
            "file. For one list from inputs to answers, pass relations={'name': your_dict}."
        )
    if not 0 < len(relations) <= _MOST_RELATIONS:
        raise ValueError(
            f"There are {len(relations)} relations, and a task takes 1 to {_MOST_RELATIONS}. Pass "
            "them by name, as in {'plural': [('cat', 'cats'), ...]}."
        )
    return relations


def _giveaway(has: Bool[Tensor, "relation input"]) -> str | None:
    chance = 1 / len(has)
    best = float((has / has.sum(1, keepdim=True)).amax(0).sum()) * chance
    if len(has) == 1 or best - chance < _LEAST_GIVEAWAY * (1 - chance):
        return None
    return (
        f"The relations have different inputs, so the query alone gives the relation away in "
        f"{best:.0%} of episodes, where chance is {chance:.0%}. A probe can read it without any "
        "inference from the examples."
    )
