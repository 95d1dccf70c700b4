"""A sweep of every layer by six targets, against `run_with_cache` and a scikit-learn loop.

The peers get factorlens's episodes and split ready-made, and compute no intervals.
"""

import copy
import warnings
from functools import partial

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.probing.logistic import LOGISTIC_STRENGTHS
from factorlens.analysis.probing.readouts import RIDGE_PENALTIES
from factorlens.analysis.probing.samples import hold_out_items, item_ids
from harness import in_turn, print_ratios

BATCH_SIZE = 64
THREAD_POOLS = ThreadpoolController()
SAME_WORK, ONE_PENALTY = "scikit-learn, penalty chosen on validation", "scikit-learn, one penalty"


def run(setup):
    sizes = setup.pick(None, (3, 4, 3, 2, 5, 3))
    n_context, n_episodes = setup.pick((40, 192), (20, 192))
    task = fl.make_task("hidden_factor", items="code", factor_sizes=sizes, n_context=n_context)
    model = fl.make_model("gpt2", task, **setup.size).to(setup.device)
    parts = Plan(task, "test", n_context, n_episodes, 0).parts().map(Plan.sample)
    sweep = f"{model.cfg.n_layers} layers x {len(task.factors)} targets"
    episodes = f"{' + '.join(str(len(part)) for part in parts)} episodes"
    described = f"{sweep}, {episodes} of {2 * n_context + 1} tokens"

    def ours(targets):
        results = fl.probe(model, task, targets, n_episodes=n_episodes, controls=False)
        return np.array([result.to_frame()["score"] for result in results.values()]).T

    kept = hold_out_items(parts.map(lambda part: item_ids(part.x_context.flatten(0, 1))), 0)
    labels = [
        torch.stack([part.factors[name][:, :-1].flatten() for name in task.factors])[:, rows]
        for part, rows in zip(parts, kept, strict=True)
    ]
    by_hand = partial(sweep_by_hand, model, parts, slice(0, -1, 2), kept, labels)
    contenders = {
        "factorlens": partial(ours, list(task.factors)),
        SAME_WORK: partial(by_hand, best_logistic),
        ONE_PENALTY: partial(by_hand, default_logistic, validate=False),
    }
    samples = " + ".join(str(int(rows.sum())) for rows in kept)
    compare(setup, f"Logistic probes: {described}, {samples} samples", contenders)

    functions = [query_factor(name) for name in task.factors]
    values = [torch.stack([function(part) for function in functions]) for part in parts]
    by_hand = partial(sweep_by_hand, model, parts, slice(-1, None), [slice(None)] * 3, values)
    contenders = {"factorlens": partial(ours, functions), SAME_WORK: partial(by_hand, best_ridge)}
    compare(setup, f"Ridge probes: {described}, at the query", contenders)


def compare(setup, title, contenders):
    seconds, scores = in_turn(contenders, rounds=setup.pick(3, 1))
    print_ratios(title, seconds)
    ours = scores.pop("factorlens")
    print(f"  Our scores run from {ours.min():.3f} to {ours.max():.3f}.")
    for name, theirs in scores.items():
        gain = ours - theirs
        print(f"  Ours less those of {name}: {gain.min():+.4f} to {gain.max():+.4f}", flush=True)
    # The other peer's penalty is not ours, so its scores need not be either.
    np.testing.assert_allclose(ours, scores[SAME_WORK], atol=0.01, rtol=0)


def query_factor(name):
    def value(episodes):
        return episodes.factors[name][:, -1].float()

    value.__name__ = name
    return value


def sweep_by_hand(model, parts, positions, kept, labels, fit, validate=True):
    """The test scores, by layer and target."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    used = [0, 1, 2] if validate else [0, 2]
    cached = [cache_by_hand(model, parts[part], names, positions) for part in used]
    scores = []
    for name in names:
        features = [each[name][kept[part]].numpy() for each, part in zip(cached, used, strict=True)]
        scaler = StandardScaler().fit(features[0])
        features = [scaler.transform(each) for each in features]
        scores.append([])
        for targets in zip(*(labels[part].numpy() for part in used), strict=True):
            *seen, test = zip(features, targets, strict=True)
            with THREAD_POOLS.limit(limits=1):  # with two, scikit-learn takes several times as long
                scores[-1].append(fit(*seen).score(*test))
    return np.array(scores)


@torch.no_grad()
def cache_by_hand(model, episodes, names, positions):
    pieces = {name: [] for name in names}
    for batch in episodes.batches(BATCH_SIZE):
        _, cache = model.run_with_cache(batch, names_filter=names)
        for name in names:
            pieces[name].append(cache[name][:, positions].flatten(0, 1).cpu())
    return {name: torch.cat(each) for name, each in pieces.items()}


def default_logistic(fit):
    return LogisticRegression(max_iter=1000).fit(*fit)


def best_logistic(fit, validation):
    """By our rule: the least loss within a standard error of the best accuracy."""
    logistic, fitted = LogisticRegression(max_iter=200, warm_start=True), []
    for strength in LOGISTIC_STRENGTHS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            fitted.append(copy.deepcopy(logistic.set_params(C=strength).fit(*fit)))
    x, y = validation
    accuracies = np.array([each.score(x, y) for each in fitted])
    losses = np.array([log_loss(y, each.predict_proba(x), labels=each.classes_) for each in fitted])
    best = accuracies.max()
    losses[accuracies < best - np.sqrt(best * (1 - best) / len(y))] = np.inf
    return fitted[losses.argmin()]


def best_ridge(fit, validation):
    x, y = fit[0].astype(np.float64), fit[1]  # the weakest penalties are lost in float32
    fitted = [Ridge(alpha=len(x) * penalty).fit(x, y) for penalty in RIDGE_PENALTIES]
    return max(fitted, key=lambda each: each.score(*validation))
