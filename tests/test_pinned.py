"""Every analysis's numbers, with its controls, on four kinds of model.

They show that a change moved nothing, and other tests show that the numbers are right.
`python tests/test_pinned.py` records them anew. Then say in the changelog what moved, and why.
"""

import json
import os
from functools import cache, partial
from pathlib import Path

import letters
import pytest
import torch

import factorlens as fl

PINNED = Path(__file__).parent / "fixtures" / "pinned.json"
# Another CPU rounds differently, which turns a subspace among directions that do equally well.
# On the one that recorded them, set FACTORLENS_PIN_TOLERANCE=1e-5.
TOLERANCE, OF_A_SUBSPACE = 0.02, 0.15
COLUMNS = ["control", "site", "rank", "n_context", "score", "low", "high", "effect", "selected"]
FIRST, SECOND = (f"blocks.{layer}.hook_resid_post" for layer in range(2))
FEW = {"n_episodes": 64}
FIT = {**FEW, "steps": 8, "lr": 1e-3}  # Adam turns rounding into steps of this size


@cache
def subject(kind):
    if kind == "language":
        task = letters.task_of("one", "long", "capital")
        return fl.wrap(letters.boot(), task, template=letters.TEMPLATE), task
    if kind == "wrapped":
        known = fl.hand_built("ridge_at_separator")
        return known.model, known.task
    shipped = {
        "native": "linear-regression-explicit",
        "classes": "hidden-factor-fix-and-rnd",
        "sequence": "rrxor-next-token",
    }
    return (model := fl.load(shipped[kind])), model.task


def call(function, *arguments, **options):
    return lambda model, task: function(model, task, *arguments, **options)


def of_subspace(use, latent, site):
    def run(model, task):
        found = fl.das(model, task, latent, sites=site, rank=2, controls=False, **FIT)
        return use(model, task, found.subspace)

    return run


def for_any(latent, site):
    return {
        "evaluate": call(fl.evaluate, **FEW),
        "probe": call(fl.probe, latent, n_episodes=256),
        "das": call(fl.das, latent, sites=site, **FIT),
        "das to the model": call(fl.das, latent, sites=site, fit_to="model", rank=2, **FIT),
        "das of a subspace": of_subspace(lambda m, t, s: s.score(m, t, **FEW), latent, site),
        "trace": call(fl.trace, latent, **FEW),
        "write": call(fl.write, latent, **FEW),
        "erase": call(fl.erase, latent, sites=site, n_episodes=512),
        "zero ablation": call(fl.patch, "zero", sites=[FIRST, SECOND], position=-1, **FEW),
        "audit": call(fl.audit, latent, n_episodes=128, steps=1, progress=False),
    }


def with_values(latent, value, site):
    steer = partial(call, fl.steer, latent, value, n_episodes=256)
    return {
        "patch": call(fl.patch, n_sources=2, **FEW),
        "steer": steer(),
        "steer a subspace": of_subspace(
            lambda m, t, s: steer(subspace=s)(m, t),
            latent,
            site,
        ),
    }


def with_heads(latent):
    return {
        "mean ablation": call(fl.patch, "mean", **FEW),
        "attribute": of_subspace(lambda m, t, s: fl.attribute(m, t, s, **FEW), latent, FIRST),
    }


SEPARATOR = fl.Site(FIRST, -2)
CASES = {
    "native": {
        **for_any("w[0]", "hook_bottleneck"),
        **with_values("w[0]", 1.5, "hook_bottleneck"),
        **with_heads("w[0]"),
        "boundless": call(fl.das, "w[0]", sites="hook_bottleneck", rank="boundless", **FIT),
        "directions": call(fl.das, "w", sites=FIRST, directions=torch.eye(64)[:9], **FEW),
        "joint das": call(fl.das, "w", sites=fl.Joint([FIRST, SECOND]), controls=False, **FIT),
        "joint erase": call(fl.erase, "w[0]", sites=fl.Joint([FIRST, SECOND]), n_episodes=512),
        "r2": call(fl.evaluate, metric="r2", context_lengths=[], **FEW),
        "compare": call(fl.compare, context_lengths=[], **FEW),
    },
    "wrapped": {
        **for_any("w[0]", SEPARATOR),
        **with_values("w[0]", 1.5, SEPARATOR),
        "algorithm": call(fl.das, "xy", algorithm="ridge", sites=SEPARATOR, **FIT),
        "algorithm's trace": call(fl.trace, "xy", algorithm="ridge", **FEW),
    },
    "classes": {
        "icl": call(fl.icl_score, **FEW),
        "in weights": call(fl.in_weights_score, n_episodes=32, sites=SECOND),
        "in context": call(fl.in_context_score, n_episodes=128, sites=SECOND),
        "flipped": call(fl.evaluate, flip_labels=0.5, context_lengths=[], **FEW),
        "das": call(fl.das, "factor", sites=SECOND, rank=[1, 2], metric="iia", **FIT),
        "zero-shot patch": call(fl.patch, zero_shot=True, metric="cross_entropy", **FEW),
    },
    "language": {
        **for_any("relation", FIRST),
        **with_values("relation", "long", FIRST),
        **with_heads("relation"),
        **{
            name: call(fl.evaluate, metric=name, context_lengths=[], **FEW)
            for name in ("first_token", "log_prob", "among_labels")
        },
        "das by first tokens": call(fl.das, "relation", sites=FIRST, metric="first_token", **FIT),
        "icl": call(fl.icl_score, **FEW),
        "zero-shot steer": call(fl.steer, "relation", "capital", zero_shot=True, n_episodes=256),
        "task vector": call(fl.task_vector, "capital", n_episodes=32),
        "function vector": call(fl.function_vector, "capital", n_episodes=32, n_context=3),
    },
    "sequence": {
        **for_any("belief", FIRST),
        **with_heads("belief"),
        "patch": call(fl.patch, **FEW),
        "icl": call(fl.icl_score, **FEW),
    },
}


def numbers(kind, name):
    result = CASES[kind][name](*subject(kind))
    results = [result, *([result.probe_after] if name.endswith("erase") else [])]
    tables = (each.to_frame()[COLUMNS].to_json(orient="values") for each in results)
    rows = [row for table in tables for row in json.loads(table)]
    if name == "function vector":
        rows += json.loads(result.head_effects.to_json(orient="values"))
    if name == "audit":
        rows += [
            [v.mechanism, v.decodable, v.learned, v.isolated] for v in result.verdicts.values()
        ]
        rows += json.loads(result.maps.query("analysis == 'probe'").to_json(orient="values"))
    return rows


def about(value, name):
    fits = any(word in name for word in ("das", "subspace", "audit", "attribute", "boundless"))
    usual = OF_A_SUBSPACE if fits else TOLERANCE
    tolerance = float(os.environ.get("FACTORLENS_PIN_TOLERANCE", usual))
    return pytest.approx(value, tolerance, tolerance) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CASES for name in CASES[kind]])
def test_the_numbers_hold(kind, name):
    pinned = json.loads(PINNED.read_text(encoding="utf-8"))[f"{kind}: {name}"]
    found, pinned = (
        sorted(each, key=lambda row: str(row[0])) for each in (numbers(kind, name), pinned)
    )
    assert found == [[about(each, name) for each in row] for row in pinned]


if __name__ == "__main__":
    torch.set_num_threads(1)
    blocks = [
        f'"{kind}: {name}": [\n'
        + ",\n".join(
            json.dumps([round(each, 6) if isinstance(each, float) else each for each in row])
            for row in numbers(kind, name)
        )
        + "\n]"
        for kind in CASES
        for name in CASES[kind]
    ]
    PINNED.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")
