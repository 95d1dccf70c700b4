"""How often `compare` names a hand-built model's algorithm. Run this file to see."""

import algorithm_models as known
import pandas as pd

import factorlens as fl

ONE_STEP = "gradient descent, 1 step"
MODELS = {
    "ridge, penalty 0.01": ("ridge", known.ridge(0.01)),
    "ridge, penalty 3": ("ridge", known.ridge(3.0)),
    "least squares": ("least squares", known.least_squares),
    "one step of size 1": (ONE_STEP, known.descent(1.0)),
    "one step of size 0.3": (ONE_STEP, known.descent(0.3)),
    "nearest neighbour": ("nearest neighbour", known.nearest_neighbour),
}
NOISES = (0.0, 0.05)


def tally(task, seeds=range(20), models=MODELS, **options):
    rows = []
    for label, (name, rule) in models.items():
        for noise in NOISES:
            model = known.running(rule, task, noise)
            found = [fl.compare(model, task, seed=seed, **options) for seed in seeds]
            rows.append(
                {
                    "model": label,
                    "noise": noise,
                    "nearest": sum(each.nearest == name for each in found),
                    "match": sum(each.match == name for each in found),
                    "tied": sum(bool(each.tied) for each in found),
                    "wrong match": sum(each.match not in (name, None) for each in found),
                }
            )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    print(tally(fl.make_task("linear_regression", dim=4, n_context=16)).to_string(index=False))
    usual = ("ridge, penalty 0.01", "one step of size 1", "nearest neighbour")
    table = tally(fl.make_task("linear_regression"), models={n: MODELS[n] for n in usual})
    print(table.to_string(index=False))
