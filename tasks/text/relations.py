"""Lists of pairs, such as countries and capitals. The latent is which list an episode is from."""

import hashlib
import textwrap
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from scipy import sparse
from torch import Tensor

import factorlens as fl

from .._support.held_data import Held, HoldsData
from .._support.lookup import Lookup
from .._support.options import check_choice, check_count, check_share, longest_context
from .pair_lists import read_lists

SPLITS = ("train", "validation", "test")

_USUAL_LENGTH = 5
_LONG_LIST = 50
_MOST_DRAWN = 12
_LEAST_GIVEAWAY = 0.1  # of the way from chance to certainty
_TIE_BREAK = 1e-6

Inputs = Int[Tensor, "batch n"]


class OfTexts(HoldsData):
    """What the tasks of texts share. Each has an exact `reference`, also with no context."""

    labels: Sequence[str]

    @abstractmethod
    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        """Each episode's inputs, the context's and then the queries'."""

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"] | None:
        return self.reference(episodes.without_context())

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        pairs = zip(self.texts(episode)[0], episode.y[0].tolist(), strict=True)
        shown = list(enumerate(pairs))[-_MOST_DRAWN:]
        for row, (index, (text, label)) in enumerate(shown):
            mark, color = (" (query)", "#D55E00") if index >= episode.n_context else ("", "black")
            short = textwrap.fill(text, 55, max_lines=1, placeholder=" …")
            line = f"{short} → {self.labels[label]}{mark}"
            ax.text(0, row, line, va="center", color=color, parse_math=False)
        ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        ax.set_axis_off()


class TextRelations(OfTexts, fl.TextTask):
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
    _data_options = ("relations",)

    def __init__(
        self,
        *,
        relations: Any,
        n_context: fl.ContextLength | None = None,
        held_out: float = 0.4,
        split_seed: int = 0,
    ) -> None:
        if check_share("held_out", held_out) == 1:
            raise ValueError("held_out=1 leaves no pairs for the contexts. Make it smaller.")
        seed = check_count("split_seed", split_seed, at_least=0)
        held = relations if isinstance(relations, Held) else read_lists(relations)
        self._as_read, self._holds_out = {"relations": held}, held_out > 0
        self._names: tuple[str, ...] = tuple(held.record["names"])
        self.inputs: tuple[str, ...] = tuple(held.record["inputs"])
        self.labels = tuple(held.record["labels"])
        self.latents = {"relation": fl.Categorical(max(2, len(self._names)))}
        self.class_names = {"relation": self._names}
        self.x = fl.Categorical(max(2, len(self.inputs)))
        self.y = fl.Categorical(len(self.labels) + 1)

        lists = np.split(held.arrays["x"], held.arrays["lengths"].cumsum()[:-1])
        split_of = assign_splits(self.inputs, lists, held_out, seed)
        self._pools = pools = _Pools(held.arrays, split_of)
        shared = pools.count_shared()
        if not self._holds_out:  # every split is the training split
            shared = shared[..., :1].repeat(1, 1, len(SPLITS))
        self._sizes = shared.diagonal().T
        fewest = int(self._sizes[:, 0].min())
        self.n_context = max(1, min(_USUAL_LENGTH, fewest - 1)) if n_context is None else n_context
        longest = longest_context(self.n_context)
        self._check_sizes(longest + 1)
        pools.swaps = swaps = (shared[..., 0] > longest) & (shared > 0).all(-1)
        swaps.diagonal().copy_(swaps.sum(1) > 1)
        self._fewest_shared = int(shared[..., 0][swaps].min()) if swaps.any() else None
        self.why_no_counterfactuals = self._why_no_swaps(shared, longest)
        self.giveaway = _giveaway(lists, len(self.inputs))
        if self.giveaway:
            warnings.warn(self.giveaway, stacklevel=4)

    @classmethod
    def _from_options(cls, options: Mapping[str, Any]) -> Self:
        """The weights go with the lists as they were read then, rightly or not."""
        if "relations" in options:
            options = {**options, "relations": read_lists(options["relations"], as_saved=True)}
        return cls(**options)

    def pairs(self, relation: str, split: str | None = None) -> list[tuple[str, str]]:
        """A relation's pairs as they were read, or those whose inputs are a split's queries."""
        own = self._names.index(check_choice("relation", relation, self._names))
        splits = range(len(SPLITS)) if split is None else [self._number_of(split)]
        inputs = torch.cat([self._pools.inputs(own, each) for each in splits]).sort().values
        answers = self._pools.look_up(inputs.new_tensor(own), inputs, -1)
        numbers = torch.stack([inputs, answers], dim=1).tolist()
        return [(self.inputs[x], self.labels[y]) for x, y in numbers]

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        self.x.check_shape("These episodes' x", episodes.x, episodes.x.shape[:2])
        self.x.check_values("These episodes' x", episodes.x)
        return [[self.inputs[x] for x in row] for row in episodes.x.tolist()]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"relation": draw.integers(len(self._names), batch)}

    def can_swap(self, base: fl.Latents, target: fl.Latents) -> Bool[Tensor, " batch"]:
        return self._pools.on(base["relation"].device).swaps[base["relation"], target["relation"]]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Inputs, Int[Tensor, "batch n"]]:
        pools, own = self._pools.on(draw.device), latents["relation"]
        split = self._number_of(draw.split)
        n_distinct = n_context + (0 if split else n_query)
        n_needed = n_context + (split == 0)
        self._check_sizes(n_needed)
        other = None
        if draw.counterpart is not None:
            if self._fewest_shared is not None and n_needed > self._fewest_shared:
                raise ValueError(
                    f"Some relations share too few inputs for {n_context} examples, so their "
                    "counterfactual contexts would differ in the inputs too. To pair only "
                    f"relations that share enough, make the task with n_context={n_context}."
                )
            can_swap = self.can_swap(latents, draw.counterpart)
            other = draw.counterpart["relation"].where(can_swap, own)
        uniform = draw.uniform(batch, n_context + n_query)
        x = pools.draw(own, other, 0, uniform[:, :n_distinct], n_context)
        if split:
            x = torch.cat([x, pools.draw(own, other, split, uniform[:, n_distinct:], None)], dim=1)
        return x, self.g(x, latents)

    def g(self, x: Inputs, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        return self._pools.on(x.device).look_up(latents["relation"][:, None], x, len(self.labels))

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """Given the context and the first query, for one who knows the lists."""
        found = self._posteriors(episodes)[:, 0]
        return {"relation": torch.nn.functional.pad(found, (0, len(self._names) == 1))}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the posterior predictive, for one who knows the lists."""
        answers = self._every_answer(episodes.x_query)
        # Equal predictions would all count as right, being taken for one first token.
        order = 1 - _TIE_BREAK * torch.arange(len(self._names), device=episodes.device).float()
        odds = self._posteriors(episodes) * order
        return odds.new_zeros(*odds.shape[:2], self.y.width).scatter_add_(-1, answers, odds).log_()

    def __repr__(self) -> str:
        sizes = zip(self._names, self._pools.sizes.sum(1).tolist(), strict=True)
        lists = ", ".join(f"{name!r}: <{size} pairs>" for name, size in sizes)
        return super().__repr__().replace(repr(self._as_read["relations"]), f"{{{lists}}}", 1)

    def _number_of(self, split: str) -> int:
        return SPLITS.index(check_choice("split", split, SPLITS)) * self._holds_out

    def _every_answer(self, x: Inputs) -> Int[Tensor, "batch n relation"]:
        relations = torch.arange(len(self._names), device=x.device)
        return self._pools.on(x.device).look_up(relations, x[..., None], len(self.labels))

    def _posteriors(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query relation"]:
        n, sizes = episodes.n_context, self._sizes.to(episodes.device)
        fits = self._every_answer(episodes.x_context) == episodes.y_context[..., None]
        fits = fits.all(1, keepdim=True) & (self._every_answer(episodes.x_query) < len(self.labels))
        if not fits.any(-1).all():
            raise ValueError("No one relation explains some of these episodes.")
        # A short list is the likelier source of any inputs that it has.
        of_context = (sizes[:, :1] - torch.arange(n, device=sizes.device)).float().log().sum(1)
        split = self._pools.on(episodes.device).split_of[episodes.x_query]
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

    def _why_no_swaps(
        self, shared: Int[Tensor, "relation relation split"], n_context: int
    ) -> str | None:
        if len(self._names) == 1:
            return "there is only one relation, so there is no other to change it to"
        if self._fewest_shared is not None:
            return None
        in_all = shared.sum(-1) if self._holds_out else shared[..., 0].clone()
        if not (most := int(in_all.fill_diagonal_(0).max())):
            return "the relations share no input, so no query has an answer under two of them"
        return (
            f"no two relations share more than {most} inputs, which is too few for contexts of "
            f"{n_context} examples and a query in each split"
        )


def _giveaway(lists: list[Int[np.ndarray, " _"]], n_inputs: int) -> str | None:
    chance, likeliest = 1 / len(lists), np.zeros(n_inputs)
    for own in sorted(lists, key=len, reverse=True):
        likeliest[own] = chance / len(own)
    best = float(likeliest.sum())
    if len(lists) == 1 or best - chance < _LEAST_GIVEAWAY * (1 - chance):
        return None
    return (
        f"The relations have different inputs, so the query alone gives the relation away in "
        f"{best:.0%} of episodes, where chance is {chance:.0%}. A probe can read it without any "
        "inference from the examples."
    )


class _Pools(Lookup):
    """The pairs of many relations, in memory that grows only with their number.

    A pool is the inputs that a relation has in a split. Each pair has a key, which sorts by
    relation, then split, then input. `starts` and `sizes` are `[relation, split]`.
    """

    swaps: Bool[Tensor, "relation relation"]

    def __init__(self, arrays: Mapping[str, Any], split_of: Int[np.ndarray, " inputs"]) -> None:
        lengths, inputs, answers = (torch.from_numpy(arrays[n]) for n in ("lengths", "x", "y"))
        self.split_of = torch.from_numpy(split_of)
        pools = torch.arange(len(lengths)).repeat_interleave(lengths) * len(SPLITS)
        pools += self.split_of[inputs]
        sizes = pools.bincount(minlength=len(lengths) * len(SPLITS))
        self.keys, order = (pools * len(split_of) + inputs).sort()
        self.answers, self.sizes = answers[order], sizes.view(-1, len(SPLITS))
        self.starts = (sizes.cumsum(0) - sizes).view_as(self.sizes)

    def inputs(self, relation: int, split: int) -> Int[Tensor, " n"]:
        start = int(self.starts[relation, split])
        return self.keys[start : start + int(self.sizes[relation, split])] % len(self.split_of)

    def look_up(
        self, relation: Int[Tensor, "*#n"], x: Int[Tensor, "*#n"], missing: int
    ) -> Int[Tensor, "*n"]:
        keys = (relation * len(SPLITS) + self.split_of[x]) * len(self.split_of) + x
        places = torch.searchsorted(self.keys, keys.contiguous()).clamp(max=len(self.keys) - 1)
        return self.answers[places].long().where(self.keys[places] == keys, missing)

    def count_shared(self) -> Int[Tensor, "relation relation split"]:
        n_inputs = len(self.split_of)
        places = (self.keys // n_inputs).numpy(), (self.keys % n_inputs).numpy()
        ones = np.ones(len(self.keys), dtype=np.int32)
        has = sparse.csr_matrix((ones, places), shape=(self.sizes.numel(), n_inputs))
        by_split = [has[split :: len(SPLITS)] for split in range(len(SPLITS))]
        return torch.from_numpy(np.dstack([(own @ own.T).toarray() for own in by_split])).long()

    def draw(
        self,
        own: Int[Tensor, " batch"],
        other: Int[Tensor, " batch"] | None,
        split: int,
        uniform: Float[Tensor, "batch n"],
        n_context: int | None,
    ) -> Int[Tensor, "batch n"]:
        """Inputs of a relation, which the `other` has too."""
        if other is None:
            places = _places(self.sizes[own, split], uniform, n_context)
            return self.keys[self.starts[own, split, None] + places] % len(self.split_of)
        drawn = torch.empty_like(uniform, dtype=torch.long)
        for first, second in set(zip(own.tolist(), other.tolist(), strict=True)):
            inputs, rows = self.inputs(first, split), (own == first) & (other == second)
            shared = inputs[self.look_up(own.new_tensor(second), inputs, -1) >= 0]
            drawn[rows] = shared[_places(own.new_tensor([len(shared)]), uniform[rows], n_context)]
        return drawn


def _places(
    sizes: Int[Tensor, " #batch"], uniform: Float[Tensor, "batch n"], n_context: int | None
) -> Int[Tensor, "batch n"]:
    """With `n_context` they are distinct, except that queries repeat once none is left."""
    steps = torch.arange(uniform.shape[1], device=uniform.device)
    left = (sizes[:, None] - steps * (n_context is not None)).clamp(min=1)
    picks = (uniform * left).long().minimum(left - 1)
    if n_context is None:
        return picks
    for step in range(1, uniform.shape[1]):
        # From a rank among those not yet taken to a place among all.
        free_below = picks[:, :step].sort().values - steps[:step]
        picks[:, step] += (free_below <= picks[:, step, None]).sum(1)
    again = n_context + (steps - n_context) % (sizes[:, None] - n_context).clamp(min=1)
    return picks.gather(1, steps.where(steps < sizes[:, None], again).expand_as(picks))


def assign_splits(
    inputs: Sequence[str], relations: Sequence[Int[np.ndarray, " _"]], held_out: float, seed: int
) -> Int[np.ndarray, " inputs"]:
    """An input's own text decides, so adding a relation or a pair moves no other input.

    A short list could be left with an empty split in that way, so its inputs are dealt out.
    """
    hashes = (hashlib.sha256(f"{seed}/{text}".encode()).digest() for text in inputs)
    places = np.fromiter((int.from_bytes(each[:6]) / 2**48 for each in hashes), float)
    splits = (places < held_out).astype(np.int64) + (places < held_out / 2)
    short = {x for own in relations if len(own) < _LONG_LIST for x in own.tolist()}
    dealt = sorted(short, key=places.__getitem__)
    together: dict[bytes, list[int]] = defaultdict(list)
    owners = np.stack([np.isin(dealt, own) for own in relations], 1)
    for x, its_owners in zip(dealt, owners, strict=True):
        together[its_owners.tobytes()].append(x)
    for group in together.values():
        n_each = min(max(1, int(len(group) * held_out / 2)), len(group) // 3) if held_out else 0
        for rank, x in enumerate(group):
            splits[x] = (rank < 2 * n_each) + (rank < n_each)
    return splits
