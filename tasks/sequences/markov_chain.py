"""A new Markov chain in each episode, from Edelman et al."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.options import check_count, check_positive
from .counting import bigram, unigram

Symbols = Int[Tensor, "batch pos"]
Probabilities = Float[Tensor, "batch pos to"]

_MOST_STATES = 64  # a belief has their square, at every position


class MarkovChain(fl.SequenceTask):
    """The latent `transitions[from, to]` has Dirichlet rows, and the tokens are the states.

    The first token is uniform, so the exact answer is the bigram counts plus `concentration`.

    Args:
        n_states: The number of states.
        concentration: That of each row's Dirichlet. Below 1, a state has few likely successors.
        n_context: The number of tokens before the query, or the fewest and the most.
    """

    training = fl.TrainingSettings(steps=2000, batch_size=32)

    def __init__(
        self, *, n_states: int = 3, concentration: float = 1.0, n_context: fl.ContextLength = 64
    ) -> None:
        if check_count("n_states", n_states, at_least=2) > _MOST_STATES:
            raise ValueError(f"n_states is {n_states:,}, and the limit is {_MOST_STATES}.")
        super().__init__(n_states, n_context)
        self.n_states = int(n_states)
        self.concentration = check_positive("concentration", concentration)
        self.latents = {"transitions": fl.Continuous((n_states, n_states))}

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        lots = 1 - draw.uniform(batch, self.n_states, self.n_states)
        # Gamma(a) is Gamma(a + 1) U^(1/a), whose logarithm does not underflow for a small a.
        larger = torch._standard_gamma(
            torch.full_like(lots, self.concentration + 1), draw.generator
        )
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
        counts = self.x.encode(episodes.x_context).mT @ self.y.encode(episodes.y_context)
        return {"transitions": self._smoothed(counts)}

    def context_free(self, episodes: fl.Episodes) -> Probabilities:
        """Uniform."""
        return torch.zeros_like(self.y.encode(episodes.y_query))

    def algorithms(self) -> list[fl.Algorithm]:
        return [make(self.n_states, self.concentration) for make in (unigram, bigram)]

    def _smoothed(self, counts: Float[Tensor, "... to"]) -> Float[Tensor, "... to"]:
        return (counts + self.concentration) / (counts + self.concentration).sum(-1, keepdim=True)
