"""Episodes as someone else's model takes them: by the user's functions, or as bare symbols."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Int
from torch import Tensor, nn

from factorlens.core.batch import (
    NO_ITEM,
    Answers,
    Batch,
    Found,
    Location,
    NoSuchPositionError,
    NoSuchRoleError,
    Rows,
    Shortcut,
    locate_by,
    locate_in_row,
)
from factorlens.core.checks import check_name
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import users_defaults
from factorlens.core.site import ALL_TOKENS, ROLES, SEPARATOR, Site
from factorlens.core.task import Task
from factorlens.models.wrapped import foreign

Positions = Mapping[str, Any] | Callable[[Episodes], Mapping[str, Any]]


class Owner(Protocol):
    """What a batch uses of the `WrappedModel` that made it."""

    model: nn.Module
    task: Task

    def _run(self, batch: "WrappedBatch", forward: Callable[[], Tensor]) -> Tensor: ...

    def _check_site(self, site: Site) -> None: ...

    def _shortcut(self, batch: "WrappedBatch", sites: Sequence[Site]) -> Shortcut | None: ...


class WrappedBatch(Batch):
    """It knows how to feed its episodes to the model, and what comes out.

    Attributes:
        whole: The batch that `part` took it from, whose trials of the short path hold for it too.
        n_drafted: How many tokens of an answer follow the longest prompt, if it has prompts.
    """

    n_drafted = 0

    def __init__(self, owner: Owner, episodes: Episodes) -> None:
        self.owner, self.episodes, self.device = owner, episodes, foreign.input_device(owner.model)
        self.whole: WrappedBatch | None = None
        self.trials: dict[tuple[Site, ...], Any] = {}
        self._checked_hooks: set[str] = set()

    @abstractmethod
    def select(self, rows: Rows) -> "WrappedBatch":
        """Some of the episodes, which may repeat, as if they had been fed alone."""

    @abstractmethod
    def _forward(self) -> Predictions: ...

    @abstractmethod
    def _locate(self, site: Site) -> Location: ...

    def run(self) -> Predictions:
        """The predictions of one forward pass, with the queries last."""
        return self.owner._run(self, self._forward)

    def predict(self) -> Answers:
        return self.run()[:, -self.episodes.n_query :]

    def answers(self, rows: Rows) -> Answers:
        return self.select(rows).predict()

    def locate(self, site: Site) -> Location:
        if site.hook not in self._checked_hooks:  # a bridge lists all of its hooks anew each time
            self.owner._check_site(site)
            self._checked_hooks.add(site.hook)
        return self._locate(site)

    def episodes_per_pass(self, most: int) -> int:
        return most

    def part(self, rows: Rows) -> "WrappedBatch":
        part = self.select(rows)
        part.whole = self.whole or self
        return part

    def shortcut(self, sites: Sequence[Site]) -> Shortcut | None:
        return self.owner._shortcut(self, sites)


def at_role(roles: Mapping[str, Found], role: str) -> Found:
    if role == SEPARATOR and role not in roles:
        raise NoSuchRoleError(
            "No token here is known to be a separator: only a start token and a template's "
            "own tokens are. Give the site a token index."
        )
    if role not in roles:
        raise NoSuchRoleError(
            f"It is not known which tokens have the role {role!r}. Tell wrap with "
            "positions=, such as {'query': -1}, or give the site a token index."
        )
    if role not in (present := [name for name, (_, items) in roles.items() if len(items)]):
        raise NoSuchRoleError(
            f"With an empty context there is no {role!r} token. Use one of {present}."
        )
    return roles[role]


class Functions(NamedTuple):
    """The user's description of a model's input and output."""

    to_tokens: Callable[[Episodes], Any]
    to_predictions: Callable[[Any], Tensor]
    positions: Positions | None


class FunctionBatch(WrappedBatch):
    def __init__(self, owner: Owner, episodes: Episodes, functions: Functions) -> None:
        super().__init__(owner, episodes)
        if any(each.dtype == torch.float64 for each in islice(owner.model.parameters(), 1)):
            episodes = episodes._map(_as_float64)
        # With the answers blanked, a function that reads `episodes.y` cannot leak them.
        self._shown = replace(episodes, y_query=torch.zeros_like(episodes.y_query))
        self._functions = functions

    def select(self, rows: Rows) -> WrappedBatch:
        return FunctionBatch(self.owner, self.episodes[rows], self._functions)

    def tokens(self) -> Any:
        def moved(value: Any) -> Any:
            return value.to(self.device) if isinstance(value, Tensor) else value

        given = self._functions.to_tokens(self._shown)
        if isinstance(given, Mapping):
            return {name: moved(value) for name, value in given.items()}
        return tuple(map(moved, given)) if isinstance(given, tuple) else moved(given)

    def _forward(self) -> Predictions:
        given, episodes, model = self.tokens(), self.episodes, self.owner.model
        with users_defaults():
            if isinstance(given, dict):
                output = model(**given)
            else:
                output = model(*given) if isinstance(given, tuple) else model(given)
            predictions = self._functions.to_predictions(output)
        counts = dict.fromkeys((episodes.n_query, episodes.n_context + episodes.n_query))
        shapes = [[len(episodes), n, self.owner.task.y.width] for n in counts]
        got = list(predictions.shape) if isinstance(predictions, Tensor) else type(predictions)
        if got not in shapes:
            raise ValueError(
                f"to_predictions returned {got}, but these episodes need "
                f"{' or '.join(map(str, shapes))}. Return [batch, n, d_out], with a prediction "
                "for each query, or for each example and then each query."
            )
        return predictions

    @property
    def has_fixed_layout(self) -> bool:  # type: ignore[override]
        return all(positions.eq(positions[:1]).all() for positions, _ in self._roles.values())

    def _locate(self, site: Site) -> Location:
        return locate_by(site, "readout", partial(at_role, self._roles), self._at_index)

    @cached_property
    def _roles(self) -> Mapping[str, Found]:
        given = self._functions.positions or {}
        by_role = given(self._shown) if callable(given) else given
        if not isinstance(by_role, Mapping):
            raise TypeError(
                "positions must be a dict from roles to token indices, such as {'query': -1}, or "
                f"a function from episodes to one. Got {type(by_role).__name__}."
            )
        roles = {role: self._checked(role, indices) for role, indices in by_role.items()}
        return {"readout": roles["query"], **roles} if "query" in roles else roles

    def _at_index(self, index: int) -> Found:
        # A row for each episode could agree on the item in one batch and not in the next.
        fixed = [found for found in self._roles.values() if len(found[0]) == 1]
        owners = [item for at, items in fixed for item in items[at[0] == index].tolist()]
        return torch.tensor([[index]]), torch.tensor(owners[:1] or [NO_ITEM])

    def _checked(self, role: str, indices: Any) -> Found:
        check_name("role in positions", role, ROLES)
        episodes = self.episodes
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


def _as_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


class SymbolBatch(WrappedBatch):
    """A sequence task's tokens, fed as they are to a model that returns logits."""

    has_fixed_layout = True

    def __init__(self, owner: Owner, episodes: Episodes) -> None:
        super().__init__(owner, episodes)
        tokens, cfg = episodes.x, getattr(owner.model, "cfg", None)
        owner.task.x.check_shape("episodes.x", tokens, tokens.shape[:2])
        has_table = getattr(cfg, "positional_embedding_type", None) in ("standard", "shortformer")
        if has_table and tokens.shape[1] > (n_ctx := getattr(cfg, "n_ctx", tokens.shape[1])):
            raise ValueError(
                f"These sequences have {tokens.shape[1]} tokens with their queries, and the "
                f"model's n_ctx is {n_ctx}. Use n_context={n_ctx - episodes.n_query} or less."
            )

    def select(self, rows: Rows) -> WrappedBatch:
        return SymbolBatch(self.owner, self.episodes[rows])

    def tokens(self) -> Int[Tensor, "batch pos"]:
        return self.episodes.x.to(self.device)

    def _forward(self) -> Predictions:
        with users_defaults():
            output = self.owner.model(tokens := self.tokens())
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"For tokens {list(tokens.shape)} the model returned {got}, and not logits "
                "[batch, pos, vocabulary]. Pass to_tokens= and to_predictions= to wrap."
            )
        _check_vocabulary(logits.shape[-1], self.owner.task)
        return logits

    def _locate(self, site: Site) -> Location:
        places = range((n := self.episodes.n_context) + self.episodes.n_query)
        roles = {"query": places[n:], "readout": places[n:], "x": places[:n], "y": places[:n]}
        return locate_in_row(site, {**roles, ALL_TOKENS: places}, places)


def check_sequence_model(model: nn.Module, task: Task) -> None:
    """Refuse at once a model whose configuration does not fit the task."""
    cfg = getattr(model, "cfg", None)
    _check_vocabulary(getattr(cfg, "d_vocab_out", -1), task)
    if getattr(cfg, "attention_dir", "causal") != "causal":
        raise ValueError(
            "This model's attention is not causal, so each position would see the token that "
            "it has to predict. Use a causal model."
        )


def _check_vocabulary(size: int, task: Task) -> None:
    """A size of -1 is TransformerLens's for one that is not set."""
    if size not in (-1, task.y.width):
        raise ValueError(
            f"The model predicts {size} tokens, and {type(task).__name__} has {task.y.width}. Use "
            "the task that it was trained on or, if it has others such as a start token, pass "
            "to_tokens=, to_predictions= and positions= to wrap."
        )
