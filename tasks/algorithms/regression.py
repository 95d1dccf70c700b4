"""Ways to regress in context. They work in double precision, since short contexts need it."""

from collections.abc import Callable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

Variables = Mapping[str, Tensor]
Inputs = Float[Tensor, "batch n dim"]
Values = Float[Tensor, "batch n d_out"]
Features = Callable[[Inputs], Float[Tensor, "batch n features"]]

_STEPS = (1, 2, 4)
_NEIGHBOURS = (1, 3)
_STEP_SIZE = 0.5


def usual_regressors(features: Features, penalty: float) -> list[fl.Algorithm]:
    """The linear ones have the variables `xx` and `xy`, which are XᵀX and Xᵀy of the features."""
    return [
        ridge(features, penalty),
        least_squares(features),
        *(gradient_descent(features, steps) for steps in _STEPS),
        *map(nearest_neighbours, _NEIGHBOURS),
    ]


def ridge(features: Features, penalty: float) -> fl.Algorithm:
    def answer(variables: Variables, x_query: Inputs, penalty: float) -> Values:
        xx, xy = variables["xx"].double(), variables["xy"].double()
        weights: Values = torch.linalg.solve(xx + penalty * xx.new_ones(xx.shape[-1]).diag(), xy)
        return features(x_query).double() @ weights

    settings = {"penalty": penalty}
    return fl.Algorithm("ridge", summarise=_moments(features), answer=answer, settings=settings)


def least_squares(features: Features) -> fl.Algorithm:
    """With too few examples, the solution of least norm."""

    def answer(variables: Variables, x_query: Inputs) -> Values:
        inverse: Values = torch.linalg.pinv(variables["xx"].double(), hermitian=True, rtol=1e-13)
        return features(x_query).double() @ inverse @ variables["xy"].double()

    return fl.Algorithm("least squares", summarise=_moments(features), answer=answer)


def gradient_descent(features: Features, steps: int) -> fl.Algorithm:
    """From zero, on half the mean squared error. So `xx` and `xy` are means here."""

    def answer(variables: Variables, x_query: Inputs, step_size: float) -> Values:
        weights = step_size * (xy := variables["xy"].double())
        for _ in range(steps - 1):
            weights = weights - step_size * (variables["xx"].double() @ weights - xy)
        return features(x_query).double() @ weights

    def summarise(episodes: fl.Episodes) -> Variables:
        sums = _moments(features)(episodes)
        needed = ["xx", "xy"] if steps > 1 else ["xy"]
        return {name: sums[name] / max(episodes.n_context, 1) for name in needed}

    return fl.Algorithm(
        f"gradient descent, {steps} step{'s' * (steps > 1)}",
        summarise=summarise,
        answer=answer,
        settings={"step_size": _STEP_SIZE},
    )


def nearest_neighbours(count: int) -> fl.Algorithm:
    def answer(variables: Variables, x_query: Inputs) -> Values:
        return neighbours_mean(variables["x"], variables["y"], x_query, count)

    name = "nearest neighbour" if count == 1 else f"{count} nearest neighbours"
    return fl.Algorithm(name, answer=answer)


def neighbours_mean(x: Inputs, y: Values, x_query: Inputs, count: int) -> Values:
    """Of as many as there are, and zero if there are none."""
    count = min(count, x.shape[1])
    apart = torch.cdist(x_query.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")
    rows = apart.topk(count, largest=False).indices
    return y[:, None].take_along_dim(rows[..., None], dim=2).sum(2) / max(count, 1)


def with_intercept(x: Inputs) -> Float[Tensor, "batch n features"]:
    return torch.nn.functional.pad(x, (0, 1), value=1.0)


def _moments(features: Features) -> Callable[[fl.Episodes], Variables]:
    def summarise(episodes: fl.Episodes) -> Variables:
        x, y = features(episodes.x_context).double(), episodes.y_context.double()
        return {"xx": x.mT @ x, "xy": x.mT @ y}

    return summarise
