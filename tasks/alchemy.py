"""Predicting what a potion does to a stone, from Mittal et al., after Wang et al. (2021).

A latent stone is a corner of a cube, numbered by a bit for each coordinate that is +1. A potion
moves a stone along one axis, if the environment's graph has that edge.
"""

from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from torch import Tensor

import factorlens as fl

from ._support.lookup import HeldOutCombinations, Lookup
from ._support.options import check_count

Trials = Int[Tensor, "batch n 5"]
Stones = Int[Tensor, "batch n 4"]

N_GRAPHS, N_POTION_MAPS, N_STONE_MAPS = 109, 48, 32
N_CORNERS, N_POTIONS, N_FEATURE_CODES = 8, 6, 4**4
_SIZES = {"graph": N_GRAPHS, "potion_map": N_POTION_MAPS, "stone_map": N_STONE_MAPS}
_N_ENVIRONMENTS = N_GRAPHS * N_POTION_MAPS * N_STONE_MAPS
_N_TRANSITIONS = N_CORNERS * N_POTIONS
_EPISODES_AT_ONCE = 64

# Twice the matrices that take reflected latent coordinates to colour, size and roundness.
_ROTATIONS = (
    ((2, 0, 0), (0, 2, 0), (0, 0, 2)),
    ((1, -1, 0), (1, 1, 0), (0, 0, 2)),
    ((1, 0, 1), (0, 2, 0), (-1, 0, 1)),
    ((2, 0, 0), (0, 1, -1), (0, 1, 1)),
)


class Chemistry(Lookup):
    """Features count from 0: three coordinates plus 1, and the reward plus 3, halved.

    Attributes:
        features: `[stone_map, corner, 4]`, how each corner looks.
        corner_of: `[stone_map, feature_code]`, the corner that looks so, or -1.
        goal: `[potion_map, potion, corner]`, where a potion takes a corner if the edge is there.
        reachable: `[graph, corner, corner]`, whether a stone can go there, or stay.
    """

    def __init__(self) -> None:
        corners = torch.arange(N_CORNERS)
        signs = 2 * (corners[:, None] >> torch.arange(3) & 1) - 1  # also the eight reflections
        reflected = signs[:, None] * signs
        coordinates = torch.cat([reflected @ torch.tensor(each).T // 2 for each in _ROTATIONS])
        rewards = signs.sum(-1, keepdim=True).expand(N_STONE_MAPS, -1, -1)
        self.features = torch.cat([coordinates + 1, (rewards + 3) // 2], dim=-1)
        self.corner_of = torch.full((N_STONE_MAPS, N_FEATURE_CODES), -1)
        self.corner_of.scatter_(1, feature_code(self.features), corners.expand(N_STONE_MAPS, -1))
        goals = [
            corners | 1 << axis if direction * flips[axis] > 0 else corners & ~(1 << axis)
            for axes, flips in product(permutations(range(3)), signs.tolist())
            for axis, direction in product(axes, (-1, 1))
        ]
        self.goal = torch.stack(goals).view(N_POTION_MAPS, N_POTIONS, N_CORNERS)
        self.reachable = _graphs(signs)


def feature_code(features: Int[Tensor, "... 4"]) -> Int[Tensor, "..."]:
    colour, size, roundness, reward = features.unbind(-1)
    return ((colour * 4 + size) * 4 + roundness) * 4 + reward


def _graphs(signs: Int[Tensor, "corner 3"]) -> Bool[Tensor, "graph corner corner"]:
    """Each axis needs each other coordinate to be anything (0), -1 or +1. Connected ones count."""
    needs = torch.zeros(3**6, 3, 3, dtype=torch.long)
    needs[:, ~torch.eye(3, dtype=torch.bool)] = torch.tensor(list(product((0, -1, 1), repeat=6)))
    may_move = (needs[:, :, None] * signs >= 0).all(-1)  # [case, axis, corner]
    corners = torch.arange(N_CORNERS)
    reachable = torch.eye(N_CORNERS, dtype=torch.bool).repeat(len(needs), 1, 1)
    for axis in range(3):
        reachable[:, corners, corners ^ 1 << axis] = may_move[:, axis]
    paths = torch.linalg.matrix_power(reachable.float(), N_CORNERS - 1)
    return reachable[(paths > 0).flatten(1).all(-1)]


class _Environments(HeldOutCombinations):
    def __init__(self, held_out: int) -> None:
        # NumPy freezes RandomState's streams, so a saved model always finds the same split.
        order = torch.from_numpy(np.random.RandomState(0).permutation(_N_ENVIRONMENTS))
        super().__init__((order < held_out).reshape(*_SIZES.values()))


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
        check_count("held_out", held_out, at_most=_N_ENVIRONMENTS - 1)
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
        drawn = _Environments.shared(self.held_out).on(draw.device).draw(batch, draw)
        return dict(zip(_SIZES, drawn.T, strict=True))

    def in_split(self, latents: fl.Latents, split: str) -> Bool[Tensor, " batch"]:
        environments = _Environments.shared(self.held_out).on(latents["graph"].device)
        return environments.in_split(*(latents[name] for name in _SIZES), split=split)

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
        rules = Chemistry.shared().on(x.device)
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
        rules, answers = Chemistry.shared(), []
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

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        """A table of stones against potions, with the resulting stone where it is another."""
        x, y = episode.x[0].tolist(), episode.y[0].tolist()
        stones = sorted({tuple(trial[:4]) for trial in x}, key=lambda stone: stone[::-1])
        box = {"boxstyle": "round", "facecolor": "#F6CDB0", "edgecolor": "#D55E00"}
        for number, ((*stone, potion), result) in enumerate(zip(x, y, strict=True)):
            text, colour = ("stays", "0.5") if result == stone else (_stone_name(result), "black")
            row, frame = stones.index(tuple(stone)), box if number >= episode.n_context else None
            ax.text(potion, row, text, color=colour, ha="center", va="center", bbox=frame)
        ax.set(xlim=(-0.5, N_POTIONS - 0.5), ylim=(-0.6, len(stones) - 0.4))
        ax.set_yticks(range(len(stones)), [_stone_name(list(stone)) for stone in stones])
        ax.set_xlabel("Potion (queries are boxed)")
        ax.set_ylabel("Stone: colour, size, roundness / reward")


def _stone_name(features: list[int]) -> str:
    return "{}{}{}/{}".format(*features)


def _trials(rows: Int[Tensor, "batch n"], latents: fl.Latents) -> Trials:
    features = Chemistry.shared().on(rows.device).features
    stones = features[latents["stone_map"][:, None], rows % N_CORNERS]
    return torch.cat([stones, rows[..., None] // N_CORNERS], dim=-1)


def _explain(episodes: fl.Episodes) -> Iterator[tuple[fl.Episodes, _Explanations]]:
    """Rules out stone maps, then potion maps, then graphs, for some episodes at a time."""
    rules = Chemistry.shared()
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
