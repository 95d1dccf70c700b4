"""A token sequence as an in-context problem: each example is a token and the one after it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.checks import check_count
from factorlens.core.episodes import Episodes
from factorlens.core.lengths import ContextLength
from factorlens.core.randomness import Draw
from factorlens.core.task.base import Task
from factorlens.core.task.counterfactuals import Counterfactuals
from factorlens.core.task.latents import LatentPart, Latents
from factorlens.core.task.sampling import Sizes
from factorlens.core.variables import RULED_OUT, Categorical, Distribution, NextToken, Variable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Symbols = Int[Tensor, "batch pos"]
Probabilities = Float[Tensor, "batch pos n_tokens"]

BELIEF = "belief"

_MOST_TOKENS = 2**16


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

    def beliefs(self, tokens: Symbols) -> Float[Tensor, "batch pos ..."] | None:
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

    def score(
        self, predictions: Probabilities, episodes: Episodes
    ) -> Float[Tensor, "batch n_query"]:
        """For each query, the KL from the exact distribution to the predicted one."""
        variable, exact = self._right_answers(episodes)
        return variable.score(predictions, exact.to(predictions))

    @property
    def allows_bf16(self) -> bool:
        """No, because the differences between beliefs are often smaller than its rounding."""
        return False

    def draw_episode(self, episode: Episodes, ax: "Axes") -> None:
        from factorlens.core.task.episode_plot import draw_sequence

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
        self, sizes: Sizes, latents: Latents, draw: Draw, queries: Symbols
    ) -> Episodes:
        return self._answered(super()._with_exact_answers(sizes, latents, draw, queries))

    def _draw_counterfactuals(
        self, parts: Sequence[LatentPart], sizes: Sizes, draw: Draw, differ: str, same_query: bool
    ) -> Counterfactuals:
        drawn = super()._draw_counterfactuals(parts, sizes, draw, differ, same_query)
        return Counterfactuals(*map(self._answered, drawn))

    def _check_declaration(self) -> None:
        super()._check_declaration()
        # As lists, a process's tables are saved with its models.
        for name, value in self._options.items():
            self._options[name] = _as_lists(value)


def _as_lists(value: object) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return value.tolist()
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_as_lists, value))
    return value
