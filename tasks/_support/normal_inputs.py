"""What Mittal et al.'s synthetic tasks share: normal inputs, and noise on a regression's y."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from ..algorithms.regression import usual_regressors, with_intercept
from .options import check_noise, check_width

OOD_SCALE = 3
PAPER_CONTEXT = (16, 128)

Inputs = Float[Tensor, "batch n dim"]
Values = Float[Tensor, "batch n 1"]
Kernel = Callable[[Float[Tensor, "batch n dim"], Float[Tensor, "batch m dim"]], Tensor]

_JITTER = 1e-6  # float32 data have this much noise of their own
_EPISODES_AT_ONCE = 128
_LEAST_PENALTY = 1e-4  # ridge needs one to tune, even where there is no noise


class NormalInputs(fl.Task):
    """x is standard normal. In the `ood` split, queries are tripled."""

    has_ood_split = True

    def __init__(self, dim: int, n_context: fl.ContextLength) -> None:
        self.dim, self.n_context = check_width("dim", dim), n_context
        self.x = fl.Continuous(dim)

    def sample_inputs(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Inputs:
        return draw.normal(*shape, self.dim)

    def sample_queries(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Inputs:
        x = self.sample_inputs(shape, latents, draw)
        return OOD_SCALE * x if draw.split == "ood" else x


class Regression(NormalInputs):
    """y is g plus normal noise, and has mean zero over the latents."""

    def __init__(self, dim: int, noise: float, n_context: fl.ContextLength) -> None:
        super().__init__(dim, n_context)
        self.noise = check_noise("noise", noise)
        self.y = fl.Continuous(1)

    def sample_outputs(self, x: Inputs, latents: fl.Latents, draw: fl.Draw) -> Values:
        return self.g(x, latents) + self.noise * draw.normal(*x.shape[:2], 1)

    def context_free(self, episodes: fl.Episodes) -> Values:
        return torch.zeros_like(episodes.y_query)

    def algorithms(self) -> list[fl.Algorithm]:
        return usual_regressors(self._features, penalty=max(self.noise**2, _LEAST_PENALTY))

    def _features(self, x: Inputs) -> Float[Tensor, "batch n features"]:
        """What the linear algorithms are linear in."""
        return with_intercept(x)

    def _kernel_ridge(self, kernel: Kernel, episodes: fl.Episodes) -> Values:
        """With g's true covariance as the kernel, the best predictor that is linear in y."""
        answers = []
        # The systems are ill-conditioned, and not every device has float64.
        for part in episodes.to("cpu").batches(_EPISODES_AT_ONCE):
            x, y, queries = part.x_context.double(), part.y_context.double(), part.x_query.double()
            ridge = max(self.noise**2, _JITTER) * x.new_ones(part.n_context).diag()
            weights = torch.cholesky_solve(y, torch.linalg.cholesky(kernel(x, x) + ridge))
            answers.append(kernel(queries, x) @ weights)
        return torch.cat(answers).to(episodes.y_query)
