"""The usual candidates for `fl.compare`. They work in double precision, as short contexts need."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

Variables = Mapping[str, Tensor]
Inputs = Float[Tensor, "batch n dim"]
Values = Float[Tensor, "batch n d_out"]
Features = Callable[[Inputs], Float[Tensor, "batch n features"]]

_STEP_SIZE = 0.5
_CONFIDENCE = 4.0


def usual_regressors(features: Features, penalty: float) -> list[fl.Algorithm]:
    """The linear ones have the variables `xx` and `xy`, which are XᵀX and Xᵀy of the features."""

    def sums(episodes: fl.Episodes) -> Variables:
        return _moments(features(episodes.x_context), episodes.y_context)

    def ridge(variables: Variables, x_query: Inputs, penalty: float) -> Values:
        return features(x_query).double() @ _ridge_weights(variables, penalty)

    def least_squares(variables: Variables, x_query: Inputs) -> Values:
        """With too few examples, the solution of least norm."""
        inverse: Values = torch.linalg.pinv(variables["xx"].double(), hermitian=True, rtol=1e-13)
        return features(x_query).double() @ inverse @ variables["xy"].double()

    return [
        fl.Algorithm("ridge", summarise=sums, answer=ridge, settings={"penalty": penalty}),
        fl.Algorithm("least squares", summarise=sums, answer=least_squares),
        *(_gradient_descent(features, steps) for steps in (1, 2, 4)),
        fl.Algorithm("nearest neighbour", answer=partial(_neighbours_mean, count=1)),
        fl.Algorithm("3 nearest neighbours", answer=partial(_neighbours_mean, count=3)),
    ]


def usual_classifiers(y: fl.Categorical) -> list[fl.Algorithm]:
    """The linear ones have an intercept. `confidence` scales an answer to logits."""

    def sums(episodes: fl.Episodes) -> Variables:
        return _moments(with_intercept(episodes.x_context), y.encode(episodes.y_context))

    def ridge(variables: Variables, x_query: Inputs, confidence: float, penalty: float) -> Values:
        return confidence * with_intercept(x_query).double() @ _ridge_weights(variables, penalty)

    def gradient(episodes: fl.Episodes) -> Variables:
        """At zero, of the mean cross-entropy."""
        errors = y.encode(episodes.y_context) - 1 / y.n_classes
        return {"xy": with_intercept(episodes.x_context).mT @ errors / max(episodes.n_context, 1)}

    def step(variables: Variables, x_query: Inputs, step_size: float) -> Values:
        return step_size * with_intercept(x_query) @ variables["xy"]

    def nearest(variables: Variables, x_query: Inputs, confidence: float) -> Values:
        examples = {"x": variables["x"], "y": y.encode(variables["y"])}
        return confidence * _neighbours_mean(examples, x_query, count=1)

    def count(episodes: fl.Episodes) -> Variables:
        return {"counts": y.encode(episodes.y_context).sum(1)}

    def shares(variables: Variables, x_query: Inputs, pseudocount: float) -> Values:
        return (variables["counts"] + pseudocount).log()[:, None].expand(-1, x_query.shape[1], -1)

    sure, step_size = {"confidence": _CONFIDENCE}, {"step_size": _CONFIDENCE}
    return [
        fl.Algorithm("ridge", summarise=sums, answer=ridge, settings=sure | {"penalty": 1.0}),
        fl.Algorithm(
            "gradient descent, 1 step", summarise=gradient, answer=step, settings=step_size
        ),
        fl.Algorithm("nearest neighbour", answer=nearest, settings=sure),
        fl.Algorithm("label counts", summarise=count, answer=shares, settings={"pseudocount": 1.0}),
    ]


def with_intercept(x: Inputs) -> Float[Tensor, "batch n dim+1"]:
    return torch.nn.functional.pad(x, (0, 1), value=1.0)


def _gradient_descent(features: Features, steps: int) -> fl.Algorithm:
    """From zero, on half the mean squared error. So `xx` and `xy` are means here."""

    def means(episodes: fl.Episodes) -> Variables:
        sums = _moments(features(episodes.x_context), episodes.y_context)
        needed = ["xx", "xy"] if steps > 1 else ["xy"]
        return {name: sums[name] / max(episodes.n_context, 1) for name in needed}

    def answer(variables: Variables, x_query: Inputs, step_size: float) -> Values:
        weights = step_size * (xy := variables["xy"].double())
        for _ in range(steps - 1):
            weights = weights - step_size * (variables["xx"].double() @ weights - xy)
        return features(x_query).double() @ weights

    name = f"gradient descent, {steps} step{'s' * (steps > 1)}"
    return fl.Algorithm(name, summarise=means, answer=answer, settings={"step_size": _STEP_SIZE})


def _neighbours_mean(examples: Variables, x_query: Inputs, count: int) -> Values:
    """Of as many as there are, and zero if there are none."""
    x, y, count = examples["x"], examples["y"], min(count, examples["x"].shape[1])
    apart = torch.cdist(x_query.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")
    rows = apart.topk(count, largest=False).indices
    return y[:, None].take_along_dim(rows[..., None], dim=2).sum(2) / max(count, 1)


def _moments(x: Inputs, y: Values) -> Variables:
    x = x.double()
    return {"xx": x.mT @ x, "xy": x.mT @ y.double()}


def _ridge_weights(variables: Variables, penalty: float) -> Float[Tensor, "batch features d_out"]:
    xx, xy = variables["xx"].double(), variables["xy"].double()
    weights: Tensor = torch.linalg.solve(xx + penalty * xx.new_ones(xx.shape[-1]).diag(), xy)
    return weights
