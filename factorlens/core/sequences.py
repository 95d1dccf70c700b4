"""Token sequences as in-context problems: each example is a token and the one after it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.core.checks import check_count, check_memory
from factorlens.core.definition import QueryScores
from factorlens.core.episode_plot import draw_sequence
from factorlens.core.episodes import ContextLength, Episodes, length_range
from factorlens.core.randomness import Draw
from factorlens.core.task import Counterfactuals, Sizes, Task, assemble
from factorlens.core.variables import (
    RULED_OUT,
    Categorical,
    Continuous,
    Distribution,
    LatentPart,
    Latents,
    NextToken,
    Variable,
)

Symbols = Int[Tensor, "batch pos"]
Probabilities = Float[Tensor, "batch pos n_tokens"]
Belief = Float[Tensor, "batch ..."]
Beliefs = Float[Tensor, "batch pos ..."]
Chances = Float[Tensor, "batch pos"]

BELIEF = "belief"

_MOST_TOKENS = 2**16
_MOST_CANDIDATES, _CANDIDATE_TOKENS = 2048, 2**18
_MOST_REDRAWS = 200
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 256, 2**24
_ROUNDING = 1e-5


class SequenceTask(Task):
    """Token sequences with hidden variables that are drawn anew for each, such as a Markov chain's.

    `episodes.x` is the sequence, and `episodes.y` holds each token's successor. Several queries
    continue each other. Answers are scored by their KL from the exact distribution, in nats.

    A subclass sets `latents`, and writes `sample_latents`, `sample_tokens`, `probabilities` and
    `predictive`. For a hidden state that moves along the sequence, see `BeliefTask`.

    Args:
        n_tokens: The size of the vocabulary.
        n_context: The number of tokens before the query, or the fewest and the most.

    Attributes:
        ANSWERS: The key in `Episodes.extras` of a counterfactual's right answers, as probabilities.
    """

    ANSWERS: ClassVar[str] = "probabilities"

    metric = "kl"
    reference_name = "exact"
    queries_follow_context = True
    training_queries = 1

    def __init__(self, n_tokens: int, n_context: ContextLength) -> None:
        n_tokens = check_count("The number of tokens", n_tokens, at_least=2, at_most=_MOST_TOKENS)
        self.x, self.y = Categorical(n_tokens), NextToken(n_tokens)
        vars(self)["n_context"] = n_context

    # What a subclass writes

    @abstractmethod
    def sample_tokens(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Symbols:
        """A sequence for each episode, where `shape` is `(batch, length)`."""

    @abstractmethod
    def probabilities(self, tokens: Symbols, latents: Latents) -> Probabilities:
        """After each of the queries' tokens, the next one's distribution for known latents."""

    @abstractmethod
    def predictive(self, tokens: Symbols) -> Probabilities:
        """After each token of a sequence, the next one's exact distribution given only those."""

    # What a subclass may write

    def beliefs(self, tokens: Symbols) -> Beliefs | None:
        """After each token of a sequence, the exact posterior. It is the target `"belief"`."""
        return None

    # What follows from the above

    @property
    def n_tokens(self) -> int:
        """The size of the vocabulary."""
        return self.x.width

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: Latents, draw: Draw
    ) -> tuple[Symbols, Symbols]:
        tokens = self.sample_tokens((batch, n_context + n_query + 1), latents, draw)
        return tokens[:, :-1], tokens[:, 1:]

    def g(self, x: Symbols, latents: Latents) -> Symbols:
        """The likeliest next token. Scores use all of `probabilities`."""
        probabilities = self.probabilities(x, latents)
        try:
            return self._checked("probabilities", probabilities, x).argmax(-1)
        except ValueError as error:
            raise ValueError(
                f"{error} If you swap or set a latent that holds probabilities, change a whole "
                "distribution, and not one entry."
            ) from None

    def reference(self, episodes: Episodes) -> Probabilities:
        return self._predictive_at_queries(episodes).log().clamp(min=RULED_OUT)

    def loss(self, predictions: Probabilities, episodes: Episodes) -> Float[Tensor, ""]:
        """The cross-entropy of the tokens that were drawn or, for counterfactuals, the KL."""
        if self.ANSWERS in episodes.extras:
            return self.score(predictions, episodes).mean()
        return super().loss(predictions, episodes)

    def score(self, predictions: Probabilities, episodes: Episodes) -> QueryScores:
        """For each query, the KL from the exact distribution to the predicted one."""
        variable, exact = self._right_answers(episodes)
        return variable.score(predictions, exact.to(predictions))

    @property
    def allows_bf16(self) -> bool:
        """No, because the differences between beliefs are often smaller than its rounding."""
        return False

    def draw_episode(self, episode: Episodes, ax: Axes) -> None:
        draw_sequence(episode, self.predictive(episode.x)[0], ax)

    def _predictive_at_queries(self, episodes: Episodes) -> Probabilities:
        whole = self._checked("predictive", self.predictive(episodes.x), episodes.x)
        return whole[:, episodes.n_context :]

    def _checked(self, method: str, probabilities: Probabilities, tokens: Symbols) -> Probabilities:
        what, variable = f"{type(self).__name__}.{method}", Distribution((self.n_tokens,))
        variable.check_shape(f"The result of {what}", probabilities, tokens.shape)
        variable.check_values(f"The results of {what}", probabilities)
        return probabilities

    def _right_answers(self, episodes: Episodes) -> tuple[Variable, Probabilities]:
        given = episodes.extras.get(self.ANSWERS)
        if given is None and self._are_of_pool(episodes):
            # `predictive` allows for every latent, so knowing the pool would count as an error.
            given = self.probabilities(episodes.x, episodes.latents)[:, episodes.n_context :]
        exact = self._predictive_at_queries(episodes) if given is None else given
        return Distribution((self.n_tokens,)), exact

    def _encoded_answers(self, x: Symbols, latents: Latents) -> Probabilities:
        repeated = {name: each.repeat_interleave(x.shape[1], 0) for name, each in latents.items()}
        return self.probabilities(x.reshape(-1, 1), repeated).reshape(*x.shape, -1)

    def _answered(self, episodes: Episodes) -> Episodes:
        exact = self.probabilities(episodes.x_query, episodes.latents)
        return replace(episodes, extras={**episodes.extras, self.ANSWERS: exact})

    def _with_exact_answers(
        self, sizes: Sizes, latents: Latents, draw: Draw, queries: Symbols | None
    ) -> Episodes:
        return self._answered(super()._with_exact_answers(sizes, latents, draw, queries))

    def _check_declaration(self) -> None:
        super()._check_declaration()
        # As lists, a process's tables are saved with its models.
        self._options.update({name: _as_lists(each) for name, each in self._options.items()})


def _as_lists(value: Any) -> object:
    if type(value) in (list, tuple):
        return type(value)(map(_as_lists, value))
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


class BeliefTask(SequenceTask):
    """A process with a hidden state, described by how an ideal observer's belief changes.

    A subclass writes `update` and `next_token`. Its one latent, `"belief"`, is the belief after
    the context. A counterfactual is another context of equal length, with the same queries.

    Args:
        n_tokens: The size of the vocabulary.
        prior: The belief before any token: probabilities of states, or any sufficient statistic.
        n_context: The number of tokens before the query, or the fewest and the most.

    Attributes:
        prior: As a tensor.
    """

    swap_together = ((BELIEF,),)  # no prefix changes one component alone

    def __init__(
        self, n_tokens: int, prior: Sequence[float] | Float[Tensor, "..."], n_context: ContextLength
    ) -> None:
        super().__init__(n_tokens, n_context)
        self.prior = torch.as_tensor(prior, dtype=torch.get_default_dtype(), device="cpu")
        self.latents = {BELIEF: Continuous(self.prior.shape)}
        self._priors: dict[torch.device, Tensor] = {}

    # What a subclass writes

    @abstractmethod
    def update(self, belief: Belief, token: Int[Tensor, " batch"]) -> Belief:
        """The belief after one more token. Its value after an impossible token is not used."""

    @abstractmethod
    def next_token(self, belief: Belief) -> Float[Tensor, "batch n_tokens"]:
        """The next token's probabilities."""

    # What a subclass may write

    def filter(self, tokens: Symbols) -> Beliefs:
        """`update` from the prior, with NaN at an impossible token. Override it for precision."""
        beliefs, chances = self._follow(self._start(len(tokens), tokens.device), tokens)
        beliefs[~(chances > 0)] = torch.nan
        return beliefs

    # What follows from the above

    def beliefs(self, tokens: Symbols) -> Beliefs:
        """After each token of a sequence, the exact posterior. It is the target `"belief"`."""
        self._check_tokens(tokens)
        check_memory(
            f"Keeping {tokens.numel():,} beliefs of {self.prior.numel():,} numbers",
            tokens.numel() * self.prior.nbytes,
            "Pass fewer sequences, or shorter ones.",
            tokens.device,
        )
        return self._filtered(tokens, 0)

    def predictive(self, tokens: Symbols) -> Probabilities:
        return torch.cat([self._after(each) for each in self._in_parts(tokens)])

    def probabilities(self, tokens: Symbols, latents: Latents) -> Probabilities:
        return self._after(self._follow(latents[BELIEF], tokens)[0])

    def posterior(self, episodes: Episodes) -> Latents:
        if not episodes.n_context:
            return {BELIEF: self._start(len(episodes), episodes.device)}
        last = [beliefs[:, -1].clone() for beliefs in self._in_parts(episodes.x_context)]
        return {BELIEF: torch.cat(last)}

    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        return {BELIEF: self._prefixes(batch, length_range(self.n_context).middle, draw)[1]}

    def sample_tokens(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Symbols:
        """What follows these beliefs."""
        return self._extend(latents[BELIEF], shape[1], draw)[0]

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: Latents, draw: Draw
    ) -> tuple[Symbols, Symbols]:
        """For chosen beliefs. No prefix need give one exactly, so the context is the nearest."""
        rest = self.sample_tokens((batch, n_query + 1), latents, draw)
        context = self._nearest(latents[BELIEF], n_context, rest[:, :-1], draw)
        tokens = torch.cat([context, rest], dim=1)
        return tokens[:, :-1], tokens[:, 1:]

    def with_latent_pool(self, size: int, *, seed: int = 0) -> NoReturn:
        """Refused, because a belief is not drawn."""
        raise ValueError(
            f"{type(self).__name__} can have no latent pool: its belief follows from the tokens. "
            "For a fixed set of sequences, pass episodes= to train."
        )

    def _start(self, batch: int, device: torch.device) -> Belief:
        if device not in self._priors:
            self._priors[device] = self.prior.to(device)
        return self._priors[device].expand(batch, *self.prior.shape).clone()

    def _check_tokens(self, tokens: Symbols) -> None:
        if not isinstance(tokens, Tensor) or tokens.ndim != 2:
            got = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
            raise ValueError(f"tokens must be a tensor of shape [batch, pos], got {got}.")
        self.x.check_values("tokens", tokens)

    def _in_parts(self, tokens: Symbols) -> Iterator[Float[Tensor, "rows pos ..."]]:
        """The beliefs of a few sequences at a time, for those who keep only a little of them."""
        self._check_tokens(tokens)
        size = max(1, _NUMBERS_AT_ONCE // max(1, tokens.shape[1] * self.prior.numel()))
        return (self._filtered(part, size * n) for n, part in enumerate(tokens.split(size)))

    def _filtered(self, tokens: Symbols, first_row: int) -> Beliefs:
        beliefs = self.filter(tokens.long())
        if (is_impossible := beliefs.isnan()).any():
            row, place = is_impossible.nonzero()[0, :2].tolist()
            raise ValueError(
                f"{type(self).__name__} cannot give token {place} of sequence {first_row + row} "
                "after those before it, so there is no belief. Use sequences that the task draws."
            )
        return beliefs

    def _after(self, beliefs: Beliefs) -> Probabilities:
        return self.next_token(beliefs.flatten(0, 1)).reshape(*beliefs.shape[:2], self.n_tokens)

    def _follow(self, belief: Belief, tokens: Symbols) -> tuple[Beliefs, Chances]:
        """With each token's probability. An impossible one leaves the belief as it was."""
        beliefs = belief.new_empty(*tokens.shape, *self.prior.shape)
        chances = belief.new_empty(tokens.shape)
        for place, token in enumerate(tokens.long().T):
            chances[:, place] = self.next_token(belief).gather(1, token[:, None])[:, 0]
            is_possible = (chances[:, place] > 0).reshape(-1, *[1] * self.prior.ndim)
            beliefs[:, place] = belief = self.update(belief, token).where(is_possible, belief)
        return beliefs, chances

    def _extend(self, belief: Belief, length: int, draw: Draw) -> tuple[Symbols, Belief]:
        """Each token is drawn from its predictive distribution, which gives the process's law."""
        tokens = torch.empty(len(belief), length, dtype=torch.long, device=belief.device)
        for place, lot in enumerate(1 - draw.uniform(length, len(belief), 1)):
            # With lots above 0, and scaled to the total, no rounding picks an impossible token.
            ends = self.next_token(belief).cumsum(-1)
            tokens[:, place] = token = (ends < lot * ends[:, -1:]).sum(-1)
            belief = self.update(belief, token)
        return tokens, belief

    def _prefixes(self, count: int, length: int, draw: Draw) -> tuple[Symbols, Belief]:
        return self._extend(self._start(count, draw.device), length, draw)

    def _allows(self, belief: Belief, tokens: Symbols) -> Bool[Tensor, " batch"]:
        return (self._follow(belief, tokens)[1] > 0).all(-1)

    def _candidates(self, length: int, draw: Draw) -> tuple[Symbols, Belief]:
        count = min(_MOST_CANDIDATES, max(2, _CANDIDATE_TOKENS // max(length, 1)))
        return self._prefixes(count, length, draw)

    def _nearest(self, wanted: Belief, length: int, queries: Symbols, draw: Draw) -> Symbols:
        """Among many drawn prefixes, and if possible among those that the queries can follow."""
        prefixes, beliefs = self._candidates(length, draw)
        distinct, which = queries.unique(dim=0, return_inverse=True)
        is_allowed = [self._allows(beliefs, each.expand(len(beliefs), -1)) for each in distinct]
        return prefixes[_closest(wanted, beliefs, torch.stack(is_allowed)[which], draw)]

    def _alike(self, prefix: Symbols, belief: Belief, draw: Draw) -> Symbols:
        """Another prefix with the same belief if one turns up, and otherwise this one."""
        prefixes, beliefs = self._candidates(prefix.shape[1], draw)
        rows = _closest(belief, beliefs, prefix.new_ones(len(prefix), 1, dtype=torch.bool), draw)
        is_same = torch.isclose(beliefs[rows], belief, rtol=_ROUNDING, atol=0)
        return prefixes[rows].where(is_same.reshape(len(prefix), -1).all(1, keepdim=True), prefix)

    def _episodes(self, context: Symbols, rest: Symbols, belief: Belief, draw: Draw) -> Episodes:
        tokens = torch.cat([context, rest], dim=1)
        sizes = (len(tokens), context.shape[1], rest.shape[1] - 1)
        return assemble(self, sizes, {BELIEF: belief}, tokens[:, :-1], tokens[:, 1:], draw)

    def _asked(self, context: Symbols, queries: Symbols, belief: Belief, draw: Draw) -> Episodes:
        last = self.g(queries, {BELIEF: belief})[:, -1:]
        return self._answered(self._episodes(context, torch.cat([queries, last], 1), belief, draw))

    def _draw_episodes(self, sizes: Sizes, draw: Draw) -> Episodes:
        batch, n_context, n_query = sizes
        context, belief = self._prefixes(batch, n_context, draw)
        return self._episodes(context, self._extend(belief, n_query + 1, draw)[0], belief, draw)

    def _with_exact_answers(
        self, sizes: Sizes, latents: Latents, draw: Draw, queries: Symbols | None
    ) -> Episodes:
        assert queries is not None
        context = self._nearest(latents[BELIEF], sizes[1], queries, draw)
        return self._asked(context, queries, latents[BELIEF], draw)

    def _draw_counterfactuals(
        self, parts: Sequence[LatentPart], sizes: Sizes, draw: Draw, differ: str, same_query: bool
    ) -> Counterfactuals:
        batch, n_context, n_query = sizes
        prefixes = partial(self._prefixes, length=n_context, draw=draw)
        context, belief = prefixes(batch)
        queries, own_queries = (self._extend(belief, n_query, draw)[0] for _ in range(2))
        base_context, base_belief = prefixes(batch)
        for _ in range(_MOST_REDRAWS):
            if not len(rows := (~self._allows(base_belief, queries)).nonzero()[:, 0]):
                break
            base_context[rows], base_belief[rows] = prefixes(len(rows))
        # Where hardly any other prefix allows the queries, the pair changes nothing.
        rows = ~self._allows(base_belief, queries)
        base_context[rows], base_belief[rows] = context[rows], belief[rows]
        source_context = self._alike(context, belief, draw)
        return Counterfactuals(
            self._asked(base_context, queries, base_belief, draw),
            self._asked(source_context, queries if same_query else own_queries, belief, draw),
            self._asked(context, queries, belief, draw),
        )

    def _check_declaration(self) -> None:
        super()._check_declaration()
        prior, who = self._start(2, torch.device("cpu")), type(self).__name__
        first = self._checked("next_token", self.next_token(prior)[:, None], torch.zeros(2, 1))
        after = self.update(prior, first[:, 0].argmax(-1))
        Continuous(self.prior.shape).check_shape(f"The result of {who}.update", after, (2,))
        if not prior.eq(self.prior).all():
            raise RuntimeError(
                f"{who} changes a belief in place, which would corrupt the episodes. Write "
                "`belief = belief * a` for `belief *= a`."
            )


def _closest(
    wanted: Belief, offered: Belief, is_allowed: Bool[Tensor, "batch candidate"], draw: Draw
) -> Int[Tensor, " batch"]:
    """Ties are common, and each row breaks them by a lot of its own."""
    flat, rows = offered.reshape(len(offered), -1), []
    units = flat.abs().mean(0)  # a belief's components may each have any
    flat, wanted = (
        (each / units).where(units > 0, 0) for each in (flat, wanted.reshape(len(wanted), -1))
    )
    parts = (wanted, is_allowed, draw.uniform(len(wanted), 1))
    for own, allowed, lots in zip(*(each.split(_ROWS_AT_ONCE) for each in parts), strict=True):
        distances = torch.cdist(own, flat, p=1)
        distances += (distances.max() + 1) * ~allowed
        rounding = _ROUNDING * own.abs().mean(1, keepdim=True)
        ranks = (distances <= distances.amin(1, keepdim=True) + rounding).cumsum(1)
        rows.append((ranks < (1 - lots) * ranks[:, -1:]).sum(1))
    return torch.cat(rows)
