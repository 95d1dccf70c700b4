"""How episodes get into someone else's model, and what comes out. Here, by the user's functions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import NO_ITEM, Found, NoSuchPositionError, NoSuchRoleError, Roles
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import users_defaults
from factorlens.core.site import ROLES, SEPARATOR
from factorlens.core.task import Task

Positions = Mapping[str, Any] | Callable[[Episodes], Mapping[str, Any]]


class Feed(Roles):
    """One batch of episodes, as a model takes it."""

    n_episodes: int
    n_query: int

    @abstractmethod
    def tokens(self, device: torch.device) -> Any:
        """The model's input."""

    @abstractmethod
    def run(self, model: nn.Module, device: torch.device) -> Float[Tensor, "batch n d_out"]:
        """The predictions of one forward pass, with the queries last."""

    @abstractmethod
    def select(self, rows: Int[Tensor, " batch"]) -> "Feed":
        """Some of the episodes, as if they had been fed alone."""

    @property
    @abstractmethod
    def roles(self) -> Mapping[str, Found]:
        """The tokens of each role that is known."""

    @property
    def has_fixed_layout(self) -> bool:
        return all(positions.eq(positions[:1]).all() for positions, _ in self.roles.values())

    def episodes_per_pass(self) -> int | None:
        """How many of these episodes fit in a modest amount of memory, if that is known."""
        return None

    def _natural(self, hook: str) -> str:
        return "readout"

    def _at_role(self, hook: str, role: str) -> Found:
        if role == SEPARATOR and role not in self.roles:
            raise NoSuchRoleError(
                "No token here is known to be a separator: only a start token and a template's "
                "own tokens are. Give the site a token index."
            )
        if role not in self.roles:
            raise NoSuchRoleError(
                f"It is not known which tokens have the role {role!r}. Tell wrap with "
                "positions=, such as {'query': -1}, or give the site a token index."
            )
        present = [name for name, (_, items) in self.roles.items() if len(items)]
        if role not in present:
            raise NoSuchRoleError(
                f"With an empty context there is no {role!r} token. Use one of {present}."
            )
        return self.roles[role]


@dataclass(frozen=True)
class Functions:
    """The user's description of a model's input and output."""

    task: Task
    to_tokens: Callable[[Episodes], Any]
    to_predictions: Callable[[Any], Tensor]
    positions: Positions | None

    def __call__(self, episodes: Episodes) -> Feed:
        # With the answers blanked, a function that reads `episodes.y` cannot leak them.
        return _FunctionFeed(self, replace(episodes, y_query=torch.zeros_like(episodes.y_query)))


class _FunctionFeed(Feed):
    def __init__(self, functions: Functions, episodes: Episodes) -> None:
        self._functions, self._episodes, self.n_episodes = functions, episodes, len(episodes)
        self.n_query = episodes.n_query

    def tokens(self, device: torch.device) -> Any:
        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        given = self._functions.to_tokens(self._episodes)
        if isinstance(given, Mapping):
            return {name: moved(value) for name, value in given.items()}
        return tuple(map(moved, given)) if isinstance(given, tuple) else moved(given)

    def run(self, model: nn.Module, device: torch.device) -> Float[Tensor, "batch n d_out"]:
        given, episodes = self.tokens(device), self._episodes
        with users_defaults():
            if isinstance(given, dict):
                output = model(**given)
            else:
                output = model(*given) if isinstance(given, tuple) else model(given)
            predictions = self._functions.to_predictions(output)
        shapes = dict.fromkeys(
            (len(episodes), n, self._functions.task.y.width)
            for n in (episodes.n_query, episodes.n_context + episodes.n_query)
        )
        if not isinstance(predictions, Tensor) or predictions.shape not in shapes:
            got = list(predictions.shape) if isinstance(predictions, Tensor) else type(predictions)
            raise ValueError(
                f"to_predictions returned {got}, but these episodes need "
                f"{' or '.join(str(list(shape)) for shape in shapes)}. Return [batch, n, d_out], "
                "with a prediction for each query, or for each example and then each query."
            )
        return predictions

    def select(self, rows: Int[Tensor, " batch"]) -> Feed:
        return _FunctionFeed(self._functions, self._episodes[rows])

    @cached_property
    def roles(self) -> Mapping[str, Found]:
        given = self._functions.positions or {}
        by_role = given(self._episodes) if callable(given) else given
        if not isinstance(by_role, Mapping):
            raise TypeError(
                "positions must be a dict from roles to token indices, such as {'query': -1}, or "
                f"a function from episodes to one. Got {type(by_role).__name__}."
            )
        roles = {role: self._checked(role, indices) for role, indices in by_role.items()}
        return {"readout": roles["query"], **roles} if "query" in roles else roles

    def _at_index(self, hook: str, index: int) -> Found:
        # A row for each episode could agree on the item in one batch and not in the next.
        owners = [
            item
            for positions, items in self.roles.values()
            if len(positions) == 1
            for item in items[positions[0] == index].tolist()
        ]
        return torch.tensor([[index]]), torch.tensor(owners[:1] or [NO_ITEM])

    def _checked(self, role: str, indices: Any) -> Found:
        check_name("role in positions", role, ROLES)
        episodes = self._episodes
        items = torch.arange(episodes.n_context + episodes.n_query)
        items = items[: episodes.n_context] if role in ("x", "y") else items[episodes.n_context :]
        try:
            positions = torch.atleast_2d(torch.as_tensor(indices)).cpu()
        except (TypeError, ValueError, RuntimeError):
            positions = None
        if positions is None or (positions.numel() and not _is_integer(positions)):
            raise TypeError(
                f"positions[{role!r}] must be token indices: a whole number, or a range, list or "
                f"tensor of them. Got {indices!r}."
            )
        if positions.shape not in ((1, len(items)), (len(episodes), len(items))):
            raise NoSuchPositionError(
                f"positions[{role!r}] has shape {list(positions.shape)}, but these episodes need "
                f"[{len(items)}] or [{len(episodes)}, {len(items)}]: one token for each "
                f"{'context example' if role in ('x', 'y') else 'query'}. Make positions a "
                "function of the episodes."
            )
        return positions.long(), items


def _is_integer(values: Tensor) -> bool:
    return not values.is_floating_point() and values.dtype != torch.bool
