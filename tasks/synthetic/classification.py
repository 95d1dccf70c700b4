"""Classification by random linear maps and random networks, from Mittal et al."""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.options import PAPER_CONTEXT, WITH_MUON, check_size, check_width
from .algorithms import Inputs, usual_classifiers, with_intercept
from .regression import NormalInputs, RandomMLP

Logits = Float[Tensor, "batch n n_classes"]
Labels = Int[Tensor, "batch n"]

_NEWTON_STEPS = 50
_STEP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.0)
_EPISODES_AT_ONCE = 256
_NEAR = 1e-3  # keeps the weight of an example finite when it coincides with the query


class _Classification(NormalInputs):
    """Labels are drawn from a softmax. Two classes have one score, the second class's log-odds."""

    def __init__(
        self, dim: int, n_classes: int, temperature: float, n_context: fl.ContextLength
    ) -> None:
        super().__init__(dim, n_context)
        self.n_classes = check_width("n_classes", n_classes, at_least=2)
        self.temperature = check_size("temperature", temperature)
        self.y = fl.Categorical(n_classes)
        self._n_scores = 1 if n_classes == 2 else n_classes

    @abstractmethod
    def _scores(self, x: Inputs, latents: fl.Latents) -> Float[Tensor, "batch n n_scores"]: ...

    def _logits(self, scores: Float[Tensor, "... n_scores"]) -> Float[Tensor, "... n_classes"]:
        return F.pad(scores / self.temperature, (self.n_classes - self._n_scores, 0))

    def decode(self, x: Inputs, latents: fl.Latents) -> Logits:
        return self._logits(self._scores(x, latents))

    def g(self, x: Inputs, latents: fl.Latents) -> Labels:
        """The most likely class."""
        return self.decode(x, latents).argmax(-1)

    def sample_outputs(self, x: Inputs, latents: fl.Latents, draw: fl.Draw) -> Labels:
        # Gumbel noise, so that a counterfactual can keep the same noise under other latents.
        logits = self.decode(x, latents)
        return (logits - (-draw.uniform(logits.shape).log()).log()).argmax(-1)

    def context_free(self, episodes: fl.Episodes) -> Logits:
        return episodes.x_query.new_zeros(len(episodes), episodes.n_query, self.n_classes)

    def algorithms(self) -> list[fl.Algorithm]:
        return usual_classifiers(fl.Categorical(self.n_classes))


class LinearClassification(_Classification):
    """The logits are (w·x + b) / temperature, with x, `w` and `b` standard normal.

    With more than two classes, `w` and `b` have a row for each. Adding the same to every row
    changes nothing, so the context cannot identify them fully.

    Args:
        dim: The length of x.
        n_classes: The number of classes.
        temperature: What the logits are divided by. The authors' code has 0.1 and a row for each
            of two classes, which is the same as 0.1 / √2 here.
    """

    reference_name = "logistic regression"

    def __init__(
        self,
        *,
        dim: int = 2,
        n_classes: int = 2,
        temperature: float = 1.0,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(dim, n_classes, temperature, n_context)
        self._rows = () if n_classes == 2 else (n_classes,)
        self.latents = {"w": fl.Continuous((*self._rows, dim)), "b": fl.Continuous(self._rows)}

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"w": draw.normal(batch, self._rows, self.dim), "b": draw.normal(batch, self._rows)}

    def _scores(self, x: Inputs, latents: fl.Latents) -> Float[Tensor, "batch n n_scores"]:
        w = latents["w"].reshape(len(x), self._n_scores, self.dim)
        return x @ w.mT + latents["b"].reshape(len(x), 1, self._n_scores)

    def reference(self, episodes: fl.Episodes) -> Logits:
        """The logits of the most probable `w` and `b` under the true prior."""
        answers = []
        for part in episodes.to("cpu").batches(_EPISODES_AT_ONCE):
            x = with_intercept(part.x.double())
            weights = self._most_probable(x[:, : part.n_context], part.y_context)
            answers.append(self._logits(x[:, part.n_context :] @ weights.mT))
        return torch.cat(answers).to(episodes.x_query)

    def _most_probable(self, x: Inputs, y: Labels) -> Float[Tensor, "batch n_scores dim"]:
        """Newton's method with a line search, for all episodes at once."""
        one_hots, free = F.one_hot(y, self.n_classes), slice(-self._n_scores, None)
        weights = x.new_zeros(len(x), self._n_scores, x.shape[-1])
        step_sizes = x.new_tensor(_STEP_SIZES)[:, None, None, None]
        scaled = x / self.temperature
        for _ in range(_NEWTON_STEPS):
            p = self._logits(x @ weights.mT).softmax(-1)[..., free]
            gradient = (p - one_hots[..., free]).mT @ scaled + weights
            if gradient.abs().max() < 1e-5:
                break
            spread = torch.diag_embed(p) - p[..., None] * p[..., None, :]
            outer = scaled[..., None] * scaled[..., None, :]
            hessian = torch.einsum("bnck,bnij->bcikj", spread, outer).flatten(3).flatten(1, 2)
            hessian = hessian + x.new_ones(hessian.shape[-1]).diag()
            step = torch.linalg.solve(hessian, gradient.flatten(1)).reshape(weights.shape)
            tried = weights - step_sizes * step
            fit = (self._logits(x @ tried.mT).log_softmax(-1) * one_hots).sum((-2, -1))
            best = (fit - tried.square().sum((-2, -1)) / 2).argmax(0)
            weights = tried[best, torch.arange(len(x), device=x.device)]
        return weights


class MLPClassification(_Classification):
    """The logits are f(x) / temperature, where f is a ReLU network with standard normal parameters.

    The latent `weights` is opaque. The authors' code is `dim=2, n_classes=10, temperature=0.1`.

    Args:
        dim: The length of x.
        n_classes: The number of classes.
        hidden: The number of hidden units.
        temperature: What the logits are divided by.
    """

    reference_name = "nearest neighbours"
    training = WITH_MUON

    def __init__(
        self,
        *,
        dim: int = 1,
        n_classes: int = 2,
        hidden: int = 64,
        temperature: float = 1.0,
        n_context: fl.ContextLength = PAPER_CONTEXT,
    ) -> None:
        super().__init__(dim, n_classes, temperature, n_context)
        self._network = RandomMLP(dim, hidden, self._n_scores)
        self.latents = {"weights": fl.Opaque()}

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"weights": draw.normal(batch, self._network.n_parameters)}

    def _scores(self, x: Inputs, latents: fl.Latents) -> Float[Tensor, "batch n n_scores"]:
        return self._network.apply(x, latents["weights"])

    def reference(self, episodes: fl.Episodes) -> Logits:
        """The log vote shares of the √n nearest examples, weighted by inverse squared distance."""
        if not episodes.n_context:
            return self.context_free(episodes)
        squared = (episodes.x_query[:, :, None] - episodes.x_context[:, None]).square().sum(-1)
        nearest, rows = squared.topk(math.isqrt(episodes.n_context), largest=False)
        labels = episodes.y_context[:, None].take_along_dim(rows, dim=-1)
        weights = F.normalize(1 / (nearest + _NEAR**2), p=1, dim=-1)
        votes = self.context_free(episodes).scatter_add(-1, labels, weights)
        # No class is ruled out, so that the cross-entropy stays finite.
        unseen = 1 / (self.n_classes * episodes.n_context)
        return F.normalize(votes + unseen, p=1, dim=-1).log()
