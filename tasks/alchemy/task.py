"""Predicting what a potion does to a stone, from Mittal et al."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.options import check_count
from .rules import (
    N_CORNERS,
    N_GRAPHS,
    N_POTION_MAPS,
    N_POTIONS,
    N_STONE_MAPS,
    Chemistry,
    derive_chemistry,
    feature_code,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Trials = Int[Tensor, "batch n 5"]
Stones = Int[Tensor, "batch n 4"]

_SIZES = {"graph": N_GRAPHS, "potion_map": N_POTION_MAPS, "stone_map": N_STONE_MAPS}
_N_ENVIRONMENTS = N_GRAPHS * N_POTION_MAPS * N_STONE_MAPS
_N_TRANSITIONS = N_CORNERS * N_POTIONS
_EPISODES_AT_ONCE = 64


class _Environments(NamedTuple):
    training: Int[Tensor, "n_training 3"]
    held_out: Int[Tensor, "n_held_out 3"]
    is_held_out: Bool[Tensor, "graph potion_map stone_map"]


class _Explanations(NamedTuple):
    """A row for each pair of maps that explains an episode's context, with the graphs that do."""

    episode: Int[Tensor, " row"]
    stone_map: Int[Tensor, " row"]
    potion_map: Int[Tensor, " row"]
    graphs: Float[Tensor, "row graph"]


class Alchemy(fl.Task):
    """x is a stone and a potion, and y the stone that results.

    A stone is its colour, size and roundness (0 to 2) and its reward (0 to 3), and a potion is 0
    to 5. An answer is right only if all four features are. Two thirds of potions do nothing, so
    an accuracy of 0.67 means that nothing was learned.

    The latents are `graph`, `potion_map` and `stone_map`. The `test` and `ood` splits both have
    the held-out environments, and `validation` has those of training. A query is not in its
    context, and if there are more queries than unseen transitions, they repeat. Only in steps of
    `train` does that surplus come from the context, which makes learning several times faster.

    Args:
        held_out: How many of the 167,424 environments training never sees.
        seen_queries: Draw queries from all 48 transitions, those of the context too, as the
            paper's DAS does.
        n_context: The context length, or the shortest and the longest. At most 47.
    """

    has_ood_split = True
    metric = "accuracy"
    reference_name = "Bayes"
    training = fl.TrainingSettings(steps=4000, optimizer="muon", lr=5e-3, weight_decay=0.1)
    training_queries = 24

    def __init__(
        self,
        *,
        held_out: int = 100_000,
        seen_queries: bool = False,
        n_context: fl.ContextLength = 40,
    ) -> None:
        if check_count("held_out", held_out) >= _N_ENVIRONMENTS:
            raise ValueError(f"held_out must be below {_N_ENVIRONMENTS:,}, got {held_out}.")
        self.held_out, self.seen_queries, self.n_context = held_out, seen_queries, n_context
        self.latents = {name: fl.Categorical(size) for name, size in _SIZES.items()}
        self.x = fl.Categorical(N_POTIONS, shape=5)
        self.y = fl.Categorical(4, shape=4)

    def transitions(self, graph: int, potion_map: int, stone_map: int) -> Int[Tensor, "48 9"]:
        """One environment in Alchemy's own units: coordinates -1 to 1, and rewards -3 to 3.

        A row is a stone, a potion and the resulting stone. Row 8p + s has potion p and corner s.
        """
        given = dict(zip(_SIZES, map(int, (graph, potion_map, stone_map)), strict=True))
        for name, value in given.items():
            if not 0 <= value < _SIZES[name]:
                raise ValueError(f"{name} must be from 0 to {_SIZES[name] - 1}, got {value}.")
        latents = {name: torch.tensor([value], device="cpu") for name, value in given.items()}
        x = _trials(torch.arange(_N_TRANSITIONS, device="cpu")[None], latents)
        step, lowest = x.new_tensor([1, 1, 1, 2]), x.new_tensor([-1, -1, -1, -3])
        before, after = (lowest + step * stones for stones in (x[..., :4], self.g(x, latents)))
        return torch.cat([before, x[..., 4:], after], dim=-1)[0]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        environments = on_device(_split_environments, draw.device, self.held_out)
        choices = environments.held_out if _holds_out(draw.split) else environments.training
        return dict(zip(_SIZES, choices[draw.integers(len(choices), batch)].T, strict=True))

    def in_split(self, latents: fl.Latents, split: str) -> Bool[Tensor, " batch"]:
        environments = on_device(_split_environments, latents["graph"].device, self.held_out)
        held_out = environments.is_held_out[tuple(latents[name] for name in _SIZES)]
        return held_out == _holds_out(split)

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Trials, Stones]:
        if n_context >= _N_TRANSITIONS:
            raise ValueError(
                f"An environment has {_N_TRANSITIONS} transitions, so n_context={n_context} "
                "leaves none for a query. Use 47 or fewer."
            )
        order = draw.uniform(batch, _N_TRANSITIONS).argsort(dim=-1)
        is_training = draw.step is not None and draw.split == "train"
        n_offered = _N_TRANSITIONS - (0 if is_training or self.seen_queries else n_context)
        from_the_end = -1 - torch.arange(n_query, device=draw.device) % n_offered
        offered = draw.uniform(order.shape).argsort(dim=-1) if self.seen_queries else order
        x = _trials(torch.cat([order[:, :n_context], offered[:, from_the_end]], dim=1), latents)
        return x, self.g(x, latents)

    def g(self, x: Trials, latents: fl.Latents) -> Stones:
        """A stone that the environment does not have stays as it is."""
        rules = _chemistry(x.device)
        graph, potion_map, stone_map = (latents[name][:, None] for name in _SIZES)
        corner = rules.corner_of[stone_map, feature_code(x[..., :4])]
        goal = rules.goal[potion_map, x[..., 4], corner]
        moves = rules.reachable[graph, corner, goal] & (corner >= 0)
        return rules.features[stone_map, goal].where(moves[..., None], x[..., :4])

    def score(
        self, predictions: Float[Tensor, "batch n_query 16"], episodes: fl.Episodes
    ) -> Float[Tensor, "batch n_query"]:
        return (self.y.unflatten(predictions).argmax(-1) == episodes.y_query).all(-1).float()

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """Exact, for a learner who does not know which environments are held out."""
        parts: dict[str, list[Tensor]] = {name: [] for name in _SIZES}
        for part, found in _explain(episodes):
            weights = found.graphs.sum(-1, keepdim=True)
            by_row = {
                "graph": found.graphs,
                "potion_map": weights * F.one_hot(found.potion_map, N_POTION_MAPS),
                "stone_map": weights * F.one_hot(found.stone_map, N_STONE_MAPS),
            }
            for name, values in by_row.items():
                parts[name].append(_shares(values, found.episode, len(part)))
        return {name: torch.cat(each).to(episodes.device) for name, each in parts.items()}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query 16"]:
        """The log of each feature's exact posterior probabilities."""
        rules, answers = _chemistry(torch.device("cpu")), []
        for part, found in _explain(episodes):
            x, stone_map = part.x_query[found.episode], found.stone_map[:, None]
            corner = rules.corner_of[stone_map, feature_code(x[..., :4])]
            goal = rules.goal[found.potion_map[:, None], x[..., 4], corner]
            with_edge = found.graphs @ rules.reachable.flatten(1).float()
            moving = with_edge.gather(1, N_CORNERS * corner.clamp(min=0) + goal)
            staying = found.graphs.sum(-1, keepdim=True) - moving
            weights = moving.new_zeros(*corner.shape, 4, 4)
            # A query is evidence too: it rules out the maps that lack its stone.
            for stones, count in ((rules.features[stone_map, goal], moving), (x[..., :4], staying)):
                count = (count * (corner >= 0))[..., None, None].expand(-1, -1, 4, 1)
                weights.scatter_add_(-1, stones[..., None], count)
            answers.append(_shares(weights, found.episode, len(part)).flatten(2))
        return torch.cat(answers).clamp(min=1e-30).log().to(episodes.device)

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query 16"]:
        """The same without a context. The likeliest answer is always that nothing happens."""
        distinct, inverse = episodes.x_query.flatten(0, 1).unique(dim=0, return_inverse=True)
        x, y = distinct[None], distinct[None, :, :4]
        answers = self.reference(fl.Episodes(x[:, :0], y[:, :0], x, y))[0]
        return answers[inverse].reshape(len(episodes), episodes.n_query, -1)

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        """A table of stones against potions, with the resulting stone where it is another."""
        x, y = episode.x[0].tolist(), episode.y[0].tolist()
        stones = sorted({tuple(trial[:4]) for trial in x}, key=lambda stone: stone[::-1])
        for number, (trial, result) in enumerate(zip(x, y, strict=True)):
            box = {"boxstyle": "round", "facecolor": "#F6CDB0", "edgecolor": "#D55E00"}
            ax.text(
                trial[4],
                stones.index(tuple(trial[:4])),
                "stays" if result == trial[:4] else _stone_name(result),
                color="0.5" if result == trial[:4] else "black",
                ha="center",
                va="center",
                bbox=box if number >= episode.n_context else None,
            )
        ax.set(xlim=(-0.5, N_POTIONS - 0.5), ylim=(-0.6, len(stones) - 0.4))
        ax.set_yticks(range(len(stones)), [_stone_name(list(stone)) for stone in stones])
        ax.set(
            xlabel="Potion (queries are boxed)", ylabel="Stone: colour, size, roundness / reward"
        )


def _stone_name(features: list[int]) -> str:
    return "{}{}{}/{}".format(*features)


def _holds_out(split: str) -> bool:
    return split in ("test", "ood")


def _chemistry(device: torch.device) -> Chemistry:
    return on_device(derive_chemistry, device)


def _split_environments(held_out: int) -> _Environments:
    every = torch.cartesian_prod(*(torch.arange(size) for size in _SIZES.values()))
    # NumPy freezes RandomState's streams, so a saved model always finds the same split.
    chosen = torch.from_numpy(np.random.RandomState(0).permutation(_N_ENVIRONMENTS)) < held_out
    return _Environments(every[~chosen], every[chosen], chosen.reshape(*_SIZES.values()))


def _trials(rows: Int[Tensor, "batch n"], latents: fl.Latents) -> Trials:
    stones = _chemistry(rows.device).features[latents["stone_map"][:, None], rows % N_CORNERS]
    return torch.cat([stones, rows[..., None] // N_CORNERS], dim=-1)


def _explain(episodes: fl.Episodes) -> Iterator[tuple[fl.Episodes, _Explanations]]:
    """Rules out stone maps, then potion maps, then graphs, for some episodes at a time."""
    rules = _chemistry(torch.device("cpu"))
    reachable = rules.reachable.flatten(1).float()
    for part in episodes.to("cpu").batches(_EPISODES_AT_ONCE):
        before, after = (
            rules.corner_of[:, feature_code(stones)]
            for stones in (part.x_context[..., :4], part.y_context)
        )
        stone_map, episode = ((before >= 0) & (after >= 0)).all(-1).nonzero().T
        before, after = before[stone_map, episode], after[stone_map, episode]
        goal = rules.goal[:, part.x_context[episode, :, 4], before]
        potion_map, kept = ((after == goal) | (after == before)).all(-1).nonzero().T
        before, after, goal = before[kept], after[kept], goal[potion_map, kept]
        crossed, blocked = (
            seen.new_zeros(len(kept), N_CORNERS**2).scatter_add_(1, N_CORNERS * before + goal, seen)
            for seen in ((after == goal).float(), (after != goal).float())
        )
        graphs = (crossed @ (1 - reachable).T + blocked @ reachable.T == 0).float()
        if len(episode[kept][graphs.any(-1)].unique()) < len(part):
            raise ValueError("No environment explains some of these contexts.")
        yield part, _Explanations(episode[kept], stone_map[kept], potion_map, graphs)


def _shares(
    weights: Float[Tensor, "row ... classes"], episode: Int[Tensor, " row"], batch: int
) -> Float[Tensor, "batch ... classes"]:
    totals = weights.new_zeros(batch, *weights.shape[1:]).index_add_(0, episode, weights)
    return F.normalize(totals, p=1, dim=-1)
