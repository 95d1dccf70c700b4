"""Hidden Markov processes: any, and the two of Shai et al."""

import warnings
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.options import check_share

Belief = Float[Tensor, "batch state"]
Transitions = Float[Tensor, "token from to"]

_MOST_ENTRIES = 2**20
_ROUNDING = 1e-4
_LEAST_LOG = -700  # whose exponential float64 still holds
_DOUBLINGS = 64  # of the number of steps, on the way to the long run


class HiddenMarkov(fl.BeliefTask):
    """Each step moves a hidden state and emits a token. The belief is the state's posterior.

    Args:
        transitions: `T[token, from, to]`, the probability of emitting the token and moving to the
            state, as a tensor, an array or nested lists. Each `T[:, from, :]` adds up to 1.
        initial: The probabilities of the state before the first token. By default the stationary
            ones or, if there are several such, those that a uniform start settles into.
        n_context: The number of tokens before the query, or the fewest and the most.
    """

    def __init__(
        self, *, transitions: Any, initial: Any = None, n_context: fl.ContextLength = 9
    ) -> None:
        table = _checked_transitions(transitions)
        start = _stationary(table.sum(0)) if initial is None else _checked_initial(initial, table)
        super().__init__(len(table), start, n_context)
        self._table, self._initial = table, start
        self._on_device: dict[tuple[torch.device, torch.dtype], Transitions] = {}

    @property
    def transitions(self) -> Transitions:
        """`T[token, from, to]`, in float64."""
        return self._table.clone()

    def update(self, belief: Belief, token: Int[Tensor, " batch"]) -> Belief:
        joint = _moved(belief, token, self._table_like(belief))
        return joint / joint.sum(-1, keepdim=True)

    def next_token(self, belief: Belief) -> Float[Tensor, "batch token"]:
        return belief @ self._table_like(belief).sum(-1).T

    def filter(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        """In logarithms, so that a state can come back from any number of tokens against it."""
        table, logs = self._table.log(), self._initial.log().expand(len(tokens), -1)
        found = torch.empty(*tokens.shape, logs.shape[1], dtype=self.prior.dtype, device="cpu")
        least = _LEAST_LOG - table.nan_to_num(neginf=0).min()
        for place, token in enumerate(tokens.cpu().T):
            joint = _moved(logs.exp(), token, self._table).log()
            # Only a belief that would underflow takes the slow way, with a matrix of its own.
            faint = (logs.nan_to_num(neginf=0) < least).any(1).nonzero()[:, 0]
            for rows in faint.split(_MOST_ENTRIES // table[0].numel()):
                joint[rows] = (logs[rows, :, None] + table[token[rows]]).logsumexp(1)
            logs = joint.log_softmax(-1)
            found[:, place] = logs.exp()
        return found.to(tokens.device)

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query token"]:
        """The exact answer for one who knows only how long the context was."""
        unseen = self._initial @ self._table.sum(0).matrix_power(episodes.n_context)
        belief = unseen.to(episodes.device, self.prior.dtype).expand(len(episodes), -1)
        return self.probabilities(episodes.x_query, {"belief": belief}).log()

    def _table_like(self, belief: Belief) -> Transitions:
        if (key := (belief.device, belief.dtype)) not in self._on_device:
            self._on_device[key] = self._table.to(belief)
        return self._on_device[key]


class Mess3(HiddenMarkov):
    """Three states and three tokens, whose beliefs form a fractal.

    Args:
        x: The probability of moving to each of the other two states.
        alpha: The probability that the token is that of the state arrived at.
        n_context: The number of tokens before the query, or the fewest and the most.
    """

    def __init__(
        self, *, x: float = 0.05, alpha: float = 0.85, n_context: fl.ContextLength = 9
    ) -> None:
        if not 0 <= x <= 0.5:
            raise ValueError(f"x must be between 0 and 0.5, got {x}.")
        same = np.eye(3, dtype=bool)
        moves = np.where(same, 1 - 2 * x, x)
        emissions = np.where(same, check_share("alpha", alpha), (1 - alpha) / 2)
        transitions = moves[None] * emissions[:, None]
        super().__init__(transitions=transitions, initial=[1 / 3] * 3, n_context=n_context)


class RRXOR(HiddenMarkov):
    """Two random bits, then their XOR, over and over from a random place in the cycle.

    The states are the cycle's start, a first bit of 0 or of 1, and an XOR to come of 1 or of 0.

    Args:
        n_context: The number of tokens before the query, or the fewest and the most.
    """

    def __init__(self, *, n_context: fl.ContextLength = 9) -> None:
        transitions = np.zeros((2, 5, 5))
        for first in (0, 1):
            transitions[first, 0, 1 + first] = 0.5
            transitions[first, 4 - first, 0] = 1
            for second in (0, 1):
                transitions[second, 1 + first, 4 - (first ^ second)] = 0.5
        super().__init__(transitions=transitions, n_context=n_context)


def _moved(belief: Belief, token: Int[Tensor, " batch"], table: Transitions) -> Belief:
    """The chance of the token and each next state, by whichever way takes less memory."""
    if len(table) > table.shape[1]:
        return (belief[:, None] @ table[token])[:, 0]
    by_token = torch.einsum("bf,kft->bkt", belief, table)
    return by_token.take_along_dim(token[:, None, None], dim=1)[:, 0]


def _as_probabilities(name: str, given: Any) -> Float[Tensor, "..."]:
    if isinstance(given, range):  # which numpy would list
        raise ValueError(f"{name} must hold probabilities, got {given}.")
    try:
        listed = given.detach().cpu().double() if isinstance(given, Tensor) else given
        values = torch.tensor(np.asarray(listed, dtype=np.float64), device="cpu")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor, an array, or nested lists of numbers with equal lengths."
        ) from error
    if not (is_valid := values.isfinite() & (values >= 0)).all():
        raise ValueError(
            f"{name} holds {float(values[~is_valid][0])} at {(~is_valid).nonzero()[0].tolist()}, "
            "which is no probability."
        )
    return values


def _checked_transitions(given: Any) -> Transitions:
    table = _as_probabilities("transitions", given)
    if table.ndim != 3 or table.shape[1] != table.shape[2] or len(table) < 2 or not table.numel():
        raise ValueError(
            f"transitions has shape {list(table.shape)}, but needs [token, from, to], with at "
            "least two tokens. From a matrix A[from, to] and emissions B[to, token], it is "
            "A[None] * B.T[:, None]."
        )
    if table.numel() > _MOST_ENTRIES:
        raise ValueError(
            f"transitions has {table.numel():,} entries, and the limit is {_MOST_ENTRIES:,}."
        )
    totals = table.sum((0, 2))
    if (errors := (totals - 1).abs()).max() > _ROUNDING:
        state = int(errors.argmax())
        is_transposed = (table.sum((0, 1)) - 1).abs().max() <= _ROUNDING
        raise ValueError(
            f"transitions[:, {state}, :] adds up to {float(totals[state]):.6g}, but from each "
            "state, all tokens and next states together need a probability of 1."
            + " The last two axes seem to be swapped: the order is [token, from, to]."
            * bool(is_transposed)
        )
    return table / totals[:, None]


def _checked_initial(given: Any, table: Transitions) -> Float[Tensor, " state"]:
    initial = _as_probabilities("initial", given)
    if initial.shape != table.shape[2:] or abs(float(initial.sum()) - 1) > _ROUNDING:
        raise ValueError(
            f"initial needs {table.shape[2]} probabilities that add up to 1, but has shape "
            f"{list(initial.shape)} and adds up to {float(initial.sum()):.6g}."
        )
    return initial / initial.sum()


def _stationary(moves: Float[Tensor, "from to"]) -> Float[Tensor, " state"]:
    # A chain that rests half of the time has the same long run, and is never periodic.
    limit = (moves + moves.new_ones(len(moves)).diag()) / 2
    for _ in range(_DOUBLINGS):
        limit = limit @ limit
        limit /= limit.sum(-1, keepdim=True)
    if (limit - limit[0]).abs().max() > _ROUNDING:
        warnings.warn(
            "Some of these states never reach each other, so there are several stationary "
            "distributions. Sequences start from the one that a uniform start settles into. Pass "
            "initial= to choose.",
            stacklevel=4,
        )
    return limit.mean(0)
