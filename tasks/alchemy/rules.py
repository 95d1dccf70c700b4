"""The chemistry of Alchemy (Wang et al. 2021), derived from its rules.

A latent stone is a corner of a cube, numbered by a bit for each coordinate that is +1. A potion
moves a stone along one axis, if the environment's graph has that edge.
"""

from itertools import permutations, product
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

N_GRAPHS, N_POTION_MAPS, N_STONE_MAPS = 109, 48, 32
N_CORNERS, N_POTIONS, N_FEATURE_CODES = 8, 6, 4**4

# Twice the matrices that take reflected latent coordinates to colour, size and roundness.
_ROTATIONS = (
    ((2, 0, 0), (0, 2, 0), (0, 0, 2)),
    ((1, -1, 0), (1, 1, 0), (0, 0, 2)),
    ((1, 0, 1), (0, 2, 0), (-1, 0, 1)),
    ((2, 0, 0), (0, 1, -1), (0, 1, 1)),
)


class Chemistry(NamedTuple):
    """Features count from 0: three coordinates plus 1, and the reward plus 3, halved.

    Attributes:
        features: How each corner looks.
        corner_of: The corner with the features of a `feature_code`, or -1.
        goal: Where a potion takes a corner if the edge is there.
        reachable: Whether a graph lets a stone go from one corner to another, or stay.
    """

    features: Int[Tensor, "stone_map corner 4"]
    corner_of: Int[Tensor, "stone_map feature_code"]
    goal: Int[Tensor, "potion_map potion corner"]
    reachable: Bool[Tensor, "graph corner corner"]


def feature_code(features: Int[Tensor, "... 4"]) -> Int[Tensor, "..."]:
    colour, size, roundness, reward = features.unbind(-1)
    return ((colour * 4 + size) * 4 + roundness) * 4 + reward


def derive_chemistry() -> Chemistry:
    corners = torch.arange(N_CORNERS)
    signs = 2 * (corners[:, None] >> torch.arange(3) & 1) - 1  # also the eight reflections
    reflected = signs[:, None] * signs
    coordinates = torch.cat([reflected @ torch.tensor(each).T // 2 for each in _ROTATIONS])
    rewards = signs.sum(-1, keepdim=True).expand(N_STONE_MAPS, -1, -1)
    features = torch.cat([coordinates + 1, (rewards + 3) // 2], dim=-1)
    corner_of = torch.full((N_STONE_MAPS, N_FEATURE_CODES), -1)
    corner_of.scatter_(1, feature_code(features), corners.expand(N_STONE_MAPS, -1))
    goal = [
        [
            corners | 1 << axis if direction * flips[axis] > 0 else corners & ~(1 << axis)
            for axis in axes
            for direction in (-1, 1)
        ]
        for axes in permutations(range(3))
        for flips in signs.tolist()
    ]
    return Chemistry(
        features, corner_of, torch.stack([torch.stack(each) for each in goal]), _graphs(signs)
    )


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
