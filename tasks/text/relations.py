"""Lists of pairs, such as countries and capitals. The latent is which list an episode is from."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import factorlens as fl

from .._support.held_data import Held, HoldsData
from .._support.options import check_choice, check_count, check_share, longest_context
from .held_out import SPLITS, assign_splits
from .input_pools import Pools
from .named_lists import read_lists
from .pair_plot import draw_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_USUAL_LENGTH = 5
_LEAST_GIVEAWAY = 0.1  # of the way from chance to certainty
_TIE_BREAK = 1e-6

Inputs = Int[Tensor, "batch n"]


class TextRelations(HoldsData, fl.TextTask):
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
        self.x, self.y = (
            fl.Categorical(max(2, len(self.inputs))),
            fl.Categorical(len(self.labels) + 1),
        )

        lengths, inputs, answers = (held.arrays[name] for name in ("lengths", "x", "y"))
        lists = np.split(inputs, lengths.cumsum()[:-1])
        split_of = assign_splits(self.inputs, lists, held_out, seed)
        pools = Pools.of(*map(torch.from_numpy, (lengths, inputs, answers, split_of)))
        shared = pools.count_shared()
        if not self._holds_out:  # every split is the training split
            shared = shared[..., :1].repeat(1, 1, len(SPLITS))
        self._sizes = shared.diagonal().T
        fewest = int(self._sizes[:, 0].min())
        self.n_context = max(1, min(_USUAL_LENGTH, fewest - 1)) if n_context is None else n_context
        longest = longest_context(self.n_context)
        self._check_sizes(longest + 1)
        swaps = (shared[..., 0] > longest) & (shared > 0).all(-1)
        swaps.diagonal().copy_(swaps.sum(1) > 1)
        self._fewest_shared = int(shared[..., 0][swaps].min()) if swaps.any() else None
        self._by_device = {torch.device("cpu"): (pools, swaps)}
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
        pools = self._tables(torch.device("cpu"))[0]
        own = self._names.index(check_choice("relation", relation, self._names))
        splits = range(len(SPLITS)) if split is None else [self._number_of(split)]
        inputs = torch.cat([pools.inputs(own, each) for each in splits]).sort().values
        answers = pools.look_up(inputs.new_tensor(own), inputs, -1).tolist()
        return [
            (self.inputs[x], self.labels[y]) for x, y in zip(inputs.tolist(), answers, strict=True)
        ]

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        self.x.check_shape("These episodes' x", episodes.x, episodes.x.shape[:2])
        self.x.check_values("These episodes' x", episodes.x)
        return [[self.inputs[x] for x in row] for row in episodes.x.tolist()]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"relation": draw.integers(len(self._names), batch)}

    def can_swap(self, base: fl.Latents, target: fl.Latents) -> Bool[Tensor, " batch"]:
        return self._tables(base["relation"].device)[1][base["relation"], target["relation"]]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Inputs, Int[Tensor, "batch n"]]:
        pools, own = self._tables(draw.device)[0], latents["relation"]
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
            other = draw.counterpart["relation"].where(
                self.can_swap(latents, draw.counterpart), own
            )
        uniform = draw.uniform(batch, n_context + n_query)
        x = pools.draw(own, other, 0, uniform[:, :n_distinct], n_context)
        if split:
            x = torch.cat([x, pools.draw(own, other, split, uniform[:, n_distinct:], None)], dim=1)
        return x, self.g(x, latents)

    def g(self, x: Inputs, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        return self._tables(x.device)[0].look_up(latents["relation"][:, None], x, len(self.labels))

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

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        return self.reference(episodes.without_context())

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        draw_pairs(self.texts(episode)[0], self.labels, episode, ax)

    def __repr__(self) -> str:
        sizes = self._tables(torch.device("cpu"))[0].sizes.sum(1).tolist()
        lists = ", ".join(
            f"{name!r}: <{n} pairs>" for name, n in zip(self._names, sizes, strict=True)
        )
        options = (f"{n}={v!r}" for n, v in self._options.items() if n != "relations")
        pool = super().__repr__().rpartition(")")[0].rpartition(".with_latent_pool")
        suffix = f"{pool[1]}{pool[2]})" if self._pool else ""
        return f"{type(self).__name__}(relations={{{lists}}}, {', '.join(options)}){suffix}"

    def _number_of(self, split: str) -> int:
        return SPLITS.index(check_choice("split", split, SPLITS)) * self._holds_out

    def _every_answer(self, x: Inputs) -> Int[Tensor, "batch n relation"]:
        relations = torch.arange(len(self._names), device=x.device)
        return self._tables(x.device)[0].look_up(relations, x[..., None], len(self.labels))

    def _posteriors(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query relation"]:
        n, sizes = episodes.n_context, self._sizes.to(episodes.device)
        fits = self._every_answer(episodes.x_context) == episodes.y_context[..., None]
        fits = fits.all(1, keepdim=True) & (self._every_answer(episodes.x_query) < len(self.labels))
        if not fits.any(-1).all():
            raise ValueError("No one relation explains some of these episodes.")
        # A short list is the likelier source of any inputs that it has.
        of_context = (sizes[:, :1] - torch.arange(n, device=sizes.device)).float().log().sum(1)
        split = self._tables(episodes.device)[0].split_of[episodes.x_query]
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

    def _tables(self, device: torch.device) -> tuple[Pools, Bool[Tensor, "relation relation"]]:
        """The pairs, and which relations can be swapped."""
        if device not in self._by_device:
            pools, swaps = self._by_device[torch.device("cpu")]
            with torch.inference_mode(False):
                self._by_device[device] = pools.to(device), swaps.to(device)
        return self._by_device[device]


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
