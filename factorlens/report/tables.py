"""Result tables cut down to what a reader needs, as text."""

import pandas as pd

from factorlens.report.labels import (
    MODEL_ROW,
    format_interval,
    format_score,
    metric_label,
    row_label,
)

_RAW_METRICS = {
    "adjusted_iia": "iia",
    "error_removed": "mse",
    "accuracy_gain": "accuracy",
    "mse_drop": "mse",
    "kl_removed": "kl",
    "kl_drop": "kl",
}


def readable_table(table: pd.DataFrame) -> pd.DataFrame:
    """The swept sites and the controls of one result, formatted."""
    is_site = (table["control"] == MODEL_ROW) & table["validation"].notna()
    table = table[table["selected"] | is_site]
    marks = (table["selected"] & is_site[table.index] & (is_site.sum() > 1)).map(
        {True: " (selected)", False: ""}
    )
    ends = zip(table["low"], table["high"], strict=True)
    metric = table["metric"].iloc[0]
    columns = {
        "": [row_label(row) + mark for (_, row), mark in zip(table.iterrows(), marks, strict=True)],
        metric_label(metric): [format_score(score, metric) for score in table["score"]],
        "95% interval": [format_interval(low, high, metric) for low, high in ends],
    }
    if unadjusted := _RAW_METRICS.get(metric):
        raw_scores = [format_score(raw, unadjusted) for raw in table["raw"]]
        columns[f"Raw {metric_label(unadjusted)}"] = raw_scores
    return pd.DataFrame(columns)


def text_table(table: pd.DataFrame) -> str:
    """Names flush left, and the other columns flush right."""
    lines = [list(map(str, table.columns)), *table.astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for first, *others in lines
    )
