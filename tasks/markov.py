"""Sequences of tokens: hidden Markov processes, and a new Markov chain in each episode."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from ._support.options import check_count, check_share, check_size

Belief = Float[Tensor, "batch state"]
Symbols = Int[Tensor, "batch pos"]
Probabilities = Float[Tensor, "batch pos to"]
Variables = Mapping[str, Tensor]
Transitions = Float[Tensor, "token from to"]

_MOST_ENTRIES = 2**20
_MOST_STATES = 64  # of a chain, whose belief has their square at every position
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
    """

    def __init__(
        self, *, transitions: Any, initial: Any = None, n_context: fl.ContextLength = 9
    ) -> None:
        table = _checked_transitions(transitions)
        if initial is None:
            start = _stationary(table.sum(0))
        else:
            start = _as_probabilities("initial", initial)
            if start.shape != table.shape[2:] or abs(float(start.sum()) - 1) > _ROUNDING:
                raise ValueError(
                    f"initial needs {table.shape[2]} probabilities that add up to 1, but has shape "
                    f"{list(start.shape)} and adds up to {float(start.sum()):.6g}."
                )
            start = start / start.sum()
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
    """Three states and three tokens, whose beliefs form a fractal (Shai et al.).

    Args:
        x: The probability of moving to each of the other two states.
        alpha: The probability that the token is that of the state arrived at.
    """

    def __init__(
        self, *, x: float = 0.05, alpha: float = 0.85, n_context: fl.ContextLength = 9
    ) -> None:
        check_share("x", x, at_most=0.5)
        same = np.eye(3, dtype=bool)
        moves = np.where(same, 1 - 2 * x, x)
        emissions = np.where(same, check_share("alpha", alpha), (1 - alpha) / 2)
        transitions = moves[None] * emissions[:, None]
        super().__init__(transitions=transitions, initial=[1 / 3] * 3, n_context=n_context)


class RRXOR(HiddenMarkov):
    """Two random bits, then their XOR, over and over from a random place in the cycle.

    The states are the cycle's start, a first bit of 0 or of 1, and an XOR to come of 1 or of 0.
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
    check_count("The number of entries in transitions", table.numel(), at_most=_MOST_ENTRIES)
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


class MarkovChain(fl.SequenceTask):
    """Edelman et al.'s task: `transitions[from, to]` has Dirichlet rows, and tokens are states.

    The first token is uniform, so the exact answer is the bigram counts plus `concentration`.

    Args:
        n_states: The number of states.
        concentration: That of each row's Dirichlet. Below 1, a state has few likely successors.
    """

    training = fl.TrainingSettings(steps=2000, batch_size=32)

    def __init__(
        self, *, n_states: int = 3, concentration: float = 1.0, n_context: fl.ContextLength = 64
    ) -> None:
        self.n_states = check_count("n_states", n_states, at_least=2, at_most=_MOST_STATES)
        super().__init__(n_states, n_context)
        self.concentration = check_size("concentration", concentration)
        self.latents = {"transitions": fl.Continuous((n_states, n_states))}

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        lots = 1 - draw.uniform(batch, self.n_states, self.n_states)
        # Gamma(a) is Gamma(a + 1) U^(1/a), whose logarithm does not underflow for a small a.
        shapes = torch.full_like(lots, self.concentration + 1)
        larger = torch._standard_gamma(shapes, draw.generator)
        return {"transitions": (larger.log() + lots.log() / self.concentration).softmax(-1)}

    def sample_tokens(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Symbols:
        batch, length = shape
        ends = latents["transitions"].cumsum(-1)
        lots = (1 - draw.uniform(batch, 1, length - 1)) * ends[..., -1:]
        successors = torch.searchsorted(ends, lots)  # of every state, at every position
        tokens = [draw.integers(self.n_states, batch, 1)]
        for successor in successors.unbind(-1):
            tokens.append(successor.gather(1, tokens[-1]))
        return torch.cat(tokens, dim=1)

    def probabilities(self, tokens: Symbols, latents: fl.Latents) -> Probabilities:
        return latents["transitions"].take_along_dim(tokens[..., None], dim=1)

    def predictive(self, tokens: Symbols) -> Probabilities:
        rows = torch.arange(len(tokens), device=tokens.device)
        counts = tokens.new_zeros(len(tokens), self.n_states, self.n_states).float()
        seen = counts.new_zeros(*tokens.shape, self.n_states)
        for place in range(1, tokens.shape[1]):
            counts[rows, tokens[:, place - 1], tokens[:, place]] += 1
            seen[:, place] = counts[rows, tokens[:, place]]
        return self._smoothed(seen)

    def beliefs(self, tokens: Symbols) -> Float[Tensor, "batch pos from to"]:
        """The posterior mean of the transitions, after each token."""
        states = self.x.encode(tokens)
        bigrams = states[:, :-1, :, None] * states[:, 1:, None]
        return self._smoothed(F.pad(bigrams, (0, 0, 0, 0, 1, 0)).cumsum(1))

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        return {"transitions": self._smoothed(self._count_pairs(episodes)["counts"])}

    def context_free(self, episodes: fl.Episodes) -> Probabilities:
        """Uniform."""
        return torch.zeros_like(self.y.encode(episodes.y_query))

    def algorithms(self) -> list[fl.Algorithm]:
        """Counting tokens, or pairs `[from, to]`. Several queries continue each other."""

        def count_tokens(episodes: fl.Episodes) -> Variables:
            return {"counts": self.x.encode(episodes.x_context).sum(1)}

        def unigram(variables: Variables, x_query: Symbols, pseudocount: float) -> Tensor:
            counts = variables["counts"][:, None] + self.x.encode(x_query).cumsum(1)
            return (counts + pseudocount).log()

        def bigram(variables: Variables, x_query: Symbols, pseudocount: float) -> Tensor:
            queries = self.x.encode(x_query)
            successors = F.pad(queries[:, 1:], (0, 0, 0, 1))
            among_queries = (queries @ queries.mT).tril(-1) @ successors
            return (queries @ variables["counts"] + among_queries + pseudocount).log()

        settings = {"pseudocount": self.concentration}
        return [
            fl.Algorithm("unigram", summarise=count_tokens, answer=unigram, settings=settings),
            fl.Algorithm("bigram", summarise=self._count_pairs, answer=bigram, settings=settings),
        ]

    def _count_pairs(self, episodes: fl.Episodes) -> Variables:
        return {"counts": self.x.encode(episodes.x_context).mT @ self.y.encode(episodes.y_context)}

    def _smoothed(self, counts: Float[Tensor, "... to"]) -> Float[Tensor, "... to"]:
        return (counts + self.concentration) / (counts + self.concentration).sum(-1, keepdim=True)
