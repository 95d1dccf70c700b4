"""Measures how often the audit is right. `python tests/calibration.py` prints the docs' tables."""

import argparse
from collections import Counter

from exam_models import EXAM

import blind_designs
import factorlens as fl
from factorlens.analysis.audit.decide import N_UNTRAINED, is_learned
from factorlens.analysis.audit.measure import probe_with_controls
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.plan import Plan

FINDINGS = ("decodable", "learned", "used", "isolated")
TRUTH = {
    "used": (True, True, True, True),
    "entangled": (True, True, True, False),
    "unused": (True, True, False, False),
    "dormant": (True, True, False, False),
    "bypassed": (True, True, None, None),
    "absent": (False, False, False, False),
}
QUIET = {"maps": False, "progress": False}


class SecondWeightIgnored(type(fl.make_task("linear_regression"))):
    """The context shows both weights, and the loss asks for an answer without the second."""

    def loss(self, predictions, episodes):
        wanted = episodes.latents["w"][:, None, :1] * episodes.x_query[..., :1]
        return (predictions - wanted).square().mean()


def findings(verdict):
    return tuple(getattr(verdict, name) for name in FINDINGS)


HARDER = {"roles": ("used", "entangled", "entangled", "bypassed"), "distractor_std": 5}


def hand_built(name, seeds):
    """Each seed's mechanism, and whether that and all the sites are right."""
    for seed in seeds:
        is_blind = name in blind_designs.DESIGNS
        known = blind_designs.DESIGNS[name](seed) if is_blind else fl.hand_built(name, seed=seed)
        audit = fl.audit(known.model, known.task, known.latent, seed=seed, **QUIET)
        verdict = audit.verdicts[known.latent]
        if is_blind:
            yield verdict.mechanism, is_right_on_blind(known, verdict)
        else:
            is_placed = all(map(known.accepts, verdict.sites))
            yield verdict.mechanism, verdict.mechanism == known.mechanism and is_placed


def is_right_on_blind(case, verdict):
    episodes, tokens = case.task.sample(64, seed=0), set()
    cache = case.model.run_with_cache(episodes)[1]
    for site in verdict.sites:
        indices = case.model.locate(site, episodes).positions[0]
        if hasattr(site, "marker"):  # which picks one of those in each episode
            indices = indices[site.marker.pick(cache[site.hook][:, indices])]
        tokens |= {(site.hook, index % cache[site.hook].shape[1]) for index in indices.tolist()}
    return verdict.mechanism == case.mechanism and tokens <= case.accepted


def exam(name, seeds):
    """Each seed's mechanism, and whether that is right, open or wrong."""
    known = EXAM[name]()
    for seed in seeds:
        audit = fl.audit(
            known.model, known.task, known.latent, split=known.split, seed=seed, **QUIET
        )
        found = audit.verdicts[known.latent].mechanism
        yield found, "right" if found in known.acceptable else "wrong" if found else "open"


def planted(seeds, **options):
    """For each planted latent, the number of right verdicts and each seed's angle."""
    task = fl.make_task("linear_regression", dim=len(options.get("roles", range(6))), n_context=24)
    right, angles = Counter(), {}
    for seed in seeds:
        model = fl.make_model("planted", task, seed=seed, **options)
        verdicts = fl.audit(model, task, seed=seed, **QUIET).verdicts
        for role, (name, verdict) in zip(model.cfg.roles, verdicts.items(), strict=True):
            right[name, role] += findings(verdict) == TRUTH[role]
            if TRUTH[role][2]:
                found = verdict.subspace if verdict.rank == 1 else None
                angle = found.angles(model.directions(name)).item() if found else 90.0
                angles.setdefault((name, role), []).append(angle)
    return right, angles


def untrained(seeds, kinds=("explicit_mlp", "implicit", "gpt2")):
    """The verdicts on the two weights, for models of each kind in turn."""
    task = fl.make_task("linear_regression", dim=2, n_context=12)
    audits = (
        fl.audit(fl.make_model(kinds[seed % len(kinds)], task, seed=seed), task, seed=seed, **QUIET)
        for seed in seeds
    )
    return [verdict for audit in audits for verdict in audit.verdicts.values()]


def trained_to_ignore(seed):
    task = fl.make_task("linear_regression", dim=2, n_context=12)
    model = fl.make_model("explicit_mlp", task, seed=seed)
    fl.train(model, SecondWeightIgnored(**task.options), steps=400, seed=seed, progress=False)
    return fl.audit(model, task, seed=seed, **QUIET).verdicts


def constructed(seed):
    """The largest angle between the `votes` slice and the subspace that carries the answer.

    First with the counterfactual episode itself as the source, and then with `das`'s sources.
    """
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=6)
    model, site = (
        fl.make_model("constructed", task).requires_grad_(False),
        "blocks.2.hook_resid_post",
    )
    base, _, target = task.counterfactuals(2048, "factor", seed=seed)
    base, source = (
        model.run_with_cache(e, names_filter=site)[1][site][:, -1] for e in (base, target)
    )
    options = {"controls": False, "seed": seed}
    exact = fl.das_tensors(
        lambda resid: resid @ model.W_U,
        base,
        source,
        source @ model.W_U,
        rank=4,
        steps=1000,
        **options,
    )
    options |= {"rank": 3, "same_query": True, "fit_to": "model", "n_episodes": 512}
    usual = fl.das(model, task, "factor", sites=site, **options)
    return [found.subspace.angles(model.W_U).max().item() for found in (exact, usual)]


SMALL = [  # the task and its options, the kind of model, and its steps of training
    ("linear_regression", {"dim": 2, "n_context": 12}, "explicit_mlp", (0, 30, 100, 300)),
    ("linear_regression", {"dim": 2, "n_context": 12}, "implicit", (0, 100, 400)),
    ("linear_regression", {"dim": 2, "n_context": 12}, "gpt2", (0, 400)),
    ("linear_regression", {"dim": 3, "n_context": 8}, "explicit_mlp", (200,)),
]
SHIPPED = {
    "linear-regression-explicit": ["w[0]", "w[1]"],
    "linear-regression-implicit": ["w[0]", "w[1]"],
    "alchemy-explicit": ["stone_map"],
    "hidden-factor-fix-and-rnd": ["factor", "mapping"],
}


def small_model(task, kind, steps, seed=0):
    model = fl.make_model(kind, task, n_layers=2, d_model=32, seed=seed)
    if steps:
        fl.train(model, task, steps=steps, progress=False)
    return model


def probes(model, latents, seed, n_episodes=1024, n_untrained=N_UNTRAINED):
    """The part of an audit that `decodable` and `learned` rest on."""
    plan = Plan.of(model.task, "test", None, n_episodes, seed)
    sites = dict.fromkeys(latents, model.default_sites())
    with borrowed(model):
        return probe_with_controls(model, plan, sites, n_untrained)


def print_learned(seeds):
    def show(name, model, latents, *size):
        found = [probes(model, latents, seed, *size) for seed in seeds]
        for latent in latents:
            answers = Counter(is_learned(each[latent]) for each in found)
            print(name, latent, dict(answers), flush=True)

    for name, options, kind, lengths in SMALL:
        task, weights = fl.make_task(name, **options), [f"w[{i}]" for i in range(options["dim"])]
        for steps in lengths:
            show(f"{kind} {options} {steps} steps", small_model(task, kind, steps), weights)
    for name, latents in SHIPPED.items():
        show(name, fl.load(name), latents)
    explicit = fl.load("linear-regression-explicit")
    show("explicit, with 128 episodes and two copies", explicit, ["w[0]", "w[1]"], 128, 2)
    task = fl.make_task("linear_regression", dim=2, n_context=12)
    for size in ((1024, 5), (128, 2)):  # episodes and copies
        found = [
            probes(small_model(task, kind, 0, seed), ["w[0]", "w[1]"], seed, *size).values()
            for seed in seeds
            for kind in ("explicit_mlp", "implicit")
        ]
        answers = Counter(is_learned(probe) for each in found for probe in each)
        print("a new untrained model for each seed", size, dict(answers), flush=True)


def print_planted(seeds):
    for right, angles in (planted(seeds, **options) for options in ({}, HARDER)):
        for latent, count in right.items():
            worst = f"at most {max(angles[latent]):.1f} degrees" if latent in angles else ""
            print(*latent, f"right in {count} of {len(seeds)}", worst, flush=True)
    print("untrained", Counter(map(findings, untrained(seeds))), flush=True)
    for seed in seeds[:3]:
        print("trained to ignore w[1]", *trained_to_ignore(seed).values(), sep="\n")
        print("constructed", *constructed(seed), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", choices=["family", "blind", "exam", "planted", "learned"])
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for part, names in {"family": fl.list_hand_built(), "blind": blind_designs.DESIGNS}.items():
        for name in names if arguments.only in (None, part) else ():
            found, right = zip(*hand_built(name, seeds), strict=True)
            print(name, f"right in {sum(right)} of {len(seeds)}", dict(Counter(found)), flush=True)
    for name in EXAM if arguments.only in (None, "exam") else ():
        print(name, dict(Counter(exam(name, seeds))), flush=True)
    if arguments.only in (None, "planted"):
        print_planted(seeds)
    if arguments.only in (None, "learned"):
        print_learned(seeds)
