"""How often each metric's 95% interval covers the truth: the table in docs/intervals.md.

Run `python tests/coverage_of_intervals.py`, or name the number of samples for each cell.
"""

import math
import sys

import torch

import factorlens as fl
from factorlens.analysis.engine.metrics import Metric, Outcome, estimates

ACCURACIES = (0.5, 0.9, 0.99, 0.999)
SIZES = (200, 1000)
NOISE = 0.5


def outcome(variable, predictions, targets, unchanged=None):
    scores, groups = variable.score(predictions, targets), torch.arange(len(targets))
    return Outcome(variable, predictions, targets, scores, groups, unchanged)


def classes(accuracy):
    """A calibrated classifier, which without its context or intervention is right half the time."""

    def draw(n, random):
        targets = (random.uniform(n) < 0.5).long()
        said = targets.where(random.uniform(n) < accuracy, 1 - targets)
        logits = torch.tensor([[accuracy, 1 - accuracy], [1 - accuracy, accuracy]]).log()[said]
        return outcome(fl.Categorical(2), logits, targets, (random.uniform(n) < 0.5).float())

    entropy = -sum(p * math.log(p) for p in (accuracy, 1 - accuracy))
    gains = {"adjusted_iia": 2 * accuracy - 1, "accuracy_gain": accuracy - 0.5}
    return draw, {"accuracy": accuracy, "cross_entropy": entropy, **gains}


def values(noise, heavy=False, active=1.0):
    """Targets are 0 outside a share `active` of rows. A heavy error is a product of two normals."""

    def draw(n, random):
        targets = random.normal(n) * (random.uniform(n) < active)
        errors = noise * random.normal(n) * (random.normal(n) if heavy else 1)
        return outcome(fl.Continuous(), (targets + errors)[:, None], targets, targets.square())

    removed, mae = 1 - noise**2 / active, noise * (2 / math.pi) ** (1 if heavy else 0.5)
    shares = {"r2": removed, "error_removed": removed}
    return draw, {"mse": noise**2, "mae": mae, **shares, "mse_drop": active - noise**2}


def rare_events(share, caught):
    """Targets are 1 in a `share` of rows, and only a share `caught` of those is predicted."""

    def draw(n, random):
        targets = (random.uniform(n) < share).float()
        predictions = targets * (random.uniform(n) < caught) + 0.01 * random.normal(n)
        return outcome(fl.Continuous(), predictions[:, None], targets, targets)

    mse = share * (1 - caught) + 0.01**2
    mae = share * (1 - caught) + (1 - share * (1 - caught)) * 0.01 * (2 / math.pi) ** 0.5
    shares = {"r2": 1 - mse / share / (1 - share), "error_removed": 1 - mse / share}
    return draw, {"mse": mse, "mae": mae, **shares, "mse_drop": share - mse}


CLASSES = {f"Accuracy {each}": classes(each) for each in ACCURACIES}
VALUES = {
    **{f"R² {each}": values(math.sqrt(1 - each)) for each in (0, 0.5, 0.99)},
    "Heavy-tailed errors": values(NOISE, heavy=True),
    "Target 0 in 90% of rows": values(0.1, active=0.1),
    "Target 0 in 99% of rows": values(0.01, active=0.01),
    "Target 1 in 2% of rows, a fifth of them missed": rare_events(0.02, 0.8),
}


def coverage(draw, truths, n, n_samples):
    """For each metric, among the samples in which it is defined."""
    random, asked = fl.Draw(torch.Generator().manual_seed(n), "test"), {}
    for number in range(n_samples):
        sample = draw(n, random)
        asked |= {(number, metric): Metric(metric).statistic(sample) for metric in truths}
    found = torch.tensor(list(estimates(asked).values()))
    score, low, high = found.reshape(n_samples, len(truths), 3).unbind(-1)
    truth = torch.tensor(list(truths.values()))
    covered = ((low <= truth) & (truth <= high)).sum(0) / score.isfinite().sum(0)
    return dict(zip(truths, covered.tolist(), strict=True))


def print_table(settings, n_samples):
    metrics = next(iter(settings.values()))[1]
    print("\n| Truth |", " | ".join(f"`{each}`" for each in metrics), "|")
    print("|---" * (1 + len(metrics)) + "|")
    for name, setting in settings.items():
        found = [coverage(*setting, n, n_samples) for n in SIZES]
        cells = (" / ".join(f"{100 * each[metric]:.1f}" for each in found) for metric in metrics)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    for each in (CLASSES, VALUES):
        print_table(each, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
