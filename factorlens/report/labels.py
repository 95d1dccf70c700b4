"""How the rows and metrics of a result table are named for readers."""

from typing import Any

import pandas as pd

MODEL_ROW = "model"
"""The `control` of a row that is no control."""

SCORE_NAMES = {
    "in_weights": "In-weights score",
    "in_context": "In-context component score",
    "icl": "In-context learning score",
}

_METRICS = {
    "mse": "MSE",
    "mae": "MAE",
    "squared_distance": "Squared distance",
    "r2": "R²",
    "accuracy": "Accuracy",
    "candidate_accuracy": "Accuracy among the candidates",
    "first_token": "Accuracy of the first token",
    "among_labels": "Accuracy among the labels",
    "log_prob": "Log probability",
    "cross_entropy": "Cross-entropy",
    "kl": "KL",
    "kl_drop": "KL removed by the context",
    "kl_removed": "Share of KL removed",
    "iia": "IIA",
    "adjusted_iia": "Adjusted IIA",
    "error_removed": "Share of error removed",
    "accuracy_gain": "Accuracy gained from the context",
    "mse_drop": "MSE removed by the context",
    "variance_share": "Share of variance",
}
_AT_MOST_ONE = (
    "r2",
    "accuracy",
    "candidate_accuracy",
    "first_token",
    "among_labels",
    "iia",
    "adjusted_iia",
    "error_removed",
    "kl_removed",
    "effect",
    "accuracy_gain",
    "variance_share",
)


def metric_label(metric: str) -> str:
    return _METRICS.get(metric, metric)


def row_label(row: "pd.Series[Any]") -> str:
    if row["control"] != MODEL_ROW or pd.isna(row["site"]):
        return str(row["label"] if pd.notna(row["label"]) else row["control"]).replace("_", " ")
    return str(row["site"]) + ("" if pd.isna(row["rank"]) else f", rank {row['rank']}")


def format_score(score: float | None, metric: str) -> str:
    """Three decimals for scores that end at 1, and three digits for errors of any size."""
    if score is None or pd.isna(score):
        return "undefined"
    return f"{score:z.3f}" if metric in _AT_MOST_ONE or abs(score) >= 1 else f"{score:z#.3g}"


def format_interval(low: float, high: float, metric: str) -> str:
    return f"{format_score(low, metric)} to {format_score(high, metric)}"


def literal(text: str) -> str:
    """Matplotlib would typeset whatever stands between dollar signs."""
    return text.replace("$", r"\$")
