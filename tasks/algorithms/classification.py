"""Ways to classify in context."""

import torch
from jaxtyping import Float
from torch import Tensor

import factorlens as fl

from .regression import Inputs, Variables, neighbours_mean, with_intercept

Logits = Float[Tensor, "batch n n_classes"]

_CONFIDENCE = 4.0


def label_counts(y: fl.Categorical) -> fl.Algorithm:
    """It heeds the context's labels and not their inputs."""

    def answer(variables: Variables, x_query: Tensor, pseudocount: float) -> Logits:
        return (variables["counts"] + pseudocount).log()[:, None].expand(-1, x_query.shape[1], -1)

    return fl.Algorithm(
        "label counts",
        summarise=lambda episodes: {"counts": y.encode(episodes.y_context).sum(1)},
        answer=answer,
        settings={"pseudocount": 1.0},
    )


def nearest_label(y: fl.Categorical) -> fl.Algorithm:
    """The nearest example's label gets the logit `confidence`, and the others zero."""

    def answer(variables: Variables, x_query: Inputs, confidence: float) -> Logits:
        return confidence * neighbours_mean(variables["x"], y.encode(variables["y"]), x_query, 1)

    return fl.Algorithm("nearest neighbour", answer=answer, settings={"confidence": _CONFIDENCE})


def one_gradient_step(y: fl.Categorical) -> fl.Algorithm:
    """From zero, on the mean cross-entropy of a linear classifier with an intercept."""

    def summarise(episodes: fl.Episodes) -> Variables:
        errors = y.encode(episodes.y_context) - 1 / y.n_classes
        return {"xy": with_intercept(episodes.x_context).mT @ errors / max(episodes.n_context, 1)}

    def answer(variables: Variables, x_query: Inputs, step_size: float) -> Logits:
        return step_size * with_intercept(x_query) @ variables["xy"]

    name, settings = "gradient descent, 1 step", {"step_size": _CONFIDENCE}
    return fl.Algorithm(name, summarise=summarise, answer=answer, settings=settings)


def ridge_on_labels(y: fl.Categorical) -> fl.Algorithm:
    """Regression on one-hot labels, with an intercept. `confidence` scales it to logits."""

    def summarise(episodes: fl.Episodes) -> Variables:
        x = with_intercept(episodes.x_context).double()
        return {"xx": x.mT @ x, "xy": x.mT @ y.encode(episodes.y_context).double()}

    def answer(variables: Variables, x_query: Inputs, confidence: float, penalty: float) -> Logits:
        xx, xy = variables["xx"].double(), variables["xy"].double()
        weights: Logits = torch.linalg.solve(xx + penalty * xx.new_ones(xx.shape[-1]).diag(), xy)
        return confidence * with_intercept(x_query).double() @ weights

    settings = {"confidence": _CONFIDENCE, "penalty": 1.0}
    return fl.Algorithm("ridge", summarise=summarise, answer=answer, settings=settings)
