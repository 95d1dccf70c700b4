"""Cuts between tokens, against attention that is computed by hand, and the verdicts that use them."""

import letters
import lookup
import pytest
import torch
from exam_models import EXAM
from outsiders import language_model, relation

import blind_designs
import factorlens as fl
from factorlens.analysis.engine.plan import Pairing, Plan
from helpers import regression, scrambled, tiny

QUIET = {"maps": False, "progress": False}


def by_hand(model, is_cut, layers, n):
    """The share of the response that is left. Each reader attends with its own keys and values."""
    base, _, target = Pairing("w").draw(Plan(model.task, "test", 6, n, 0).scoring())
    (before, theirs), after = model.run_with_cache(base), model(target)
    seen = {}

    def keep(value, hook):
        seen[hook.name[-1] if hook.name[-2] == "_" else "allowed"] = value

    def attend(z, hook):
        for reader in range(z.shape[1]):
            k, v = (
                theirs[hook.name[:-1] + name].where(is_cut[reader, :, None, None], seen[name])
                for name in "kv"
            )
            scores = torch.einsum("bhd,bshd->bhs", seen["q"][:, reader], k) / z.shape[-1] ** 0.5
            scores = scores.where(seen["allowed"][:, :, reader].isfinite(), -torch.inf)
            z[:, reader] = torch.einsum("bhs,bshd->bhd", scores.softmax(-1), v)

    hooks = [
        (f"blocks.{layer}.attn.hook_{name}", attend if name == "z" else keep)
        for layer in layers
        for name in ("q", "k", "v", "attn_scores", "z")
    ]
    cut = model.run_with_hooks(target, fwd_hooks=hooks)
    return float(1 - (cut - after)[:, -1].square().sum() / (before - after)[:, -1].square().sum())


@pytest.mark.parametrize(("kind", "per_example"), [("implicit", 1), ("gpt2", 2)])
@torch.no_grad()
def test_cuts_are_those_of_attention_by_hand(kind, per_example):
    model = scrambled(tiny(kind, regression(), n_layers=3))
    found = fl.routes(model, model.task, "w", n_episodes=16)
    items = torch.arange(6 * per_example + 1) // per_example
    is_example, is_other = items < 6, items[:, None] != items
    assert found.score == pytest.approx(
        by_hand(model, is_example[:, None] & is_other, range(3), 16), abs=1e-4
    )
    lost = found.to_map().loc["blocks.1.attn"]
    to_query, between = (
        ~is_example[:, None] & is_example,
        is_example[:, None] & is_example & is_other,
    )
    assert lost["examples → query"] == pytest.approx(
        1 - by_hand(model, to_query, [1], 16), abs=1e-4
    )
    assert lost["examples → other examples"] == pytest.approx(
        1 - by_hand(model, between, [1], 16), abs=1e-4
    )
    assert "query → examples" not in lost
    assert 0 < lost["examples → other examples"] < lost["examples → query"]


def test_an_induction_circuit_is_direct_and_needs_each_label_to_see_its_input(tmp_path):
    model = lookup.trained()
    between = [("x", "own example"), ("y", "query"), ("y", "other examples")]
    patched, cut = (
        fl.routes(model, model.task, "table", between=between, mode=m) for m in ("patch", "cut")
    )
    assert patched.score > 0.95 < patched.controls["same_latent"]
    # The inputs are the same on both sides, so only a cut shows that they are needed.
    assert (
        patched.to_map()["x → own example"].abs().max()
        < 0.02
        < 0.5
        < cut.to_map()["x → own example"].iloc[0]
    )
    assert patched.to_map()["y → query"].tolist() == pytest.approx([0, 1, 1], abs=0.05)
    cut.plot()
    cut.save(tmp_path)
    assert repr(fl.load(tmp_path)) == repr(cut)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_a_language_models_answers_reach_the_query_only_through_attention(kind, tmp_path):
    model = fl.wrap(language_model(kind, tmp_path), task := relation(), template=" {x}: {y}\n")
    between = [("examples", "query"), ("query", "examples")]
    if kind == "gpt2":  # a longer prompt gives its query another embedding
        with pytest.raises(ValueError, match="length of its prompt"):
            fl.routes(model, task, "relation", n_episodes=32)
        model.model.original_model.transformer.wpe.weight.data.zero_()
    found = (
        fl.routes(model, task, "relation", between=between, n_episodes=32)
        .to_map()
        .loc["all layers"]
    )
    assert found["examples → query"] > 0.5
    assert found["query → examples"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_prompts_of_two_lengths_are_aligned():
    task = letters.task_of("one", "long", "capital")
    model = fl.wrap(letters.boot(), task, template=letters.TEMPLATE)
    found = fl.routes(
        model, task, "relation", between=[("examples", "query"), ("x", "query")], n_episodes=64
    )
    assert found.to_map().loc["all layers"].tolist() == pytest.approx([1, 0], abs=0.25)


def test_what_cannot_be_cut_is_refused():
    with pytest.raises(ValueError, match="cannot be cut: it has no blocks"):
        fl.routes(model := tiny("lstm"), model.task, "w")
    with pytest.raises(TypeError, match="list of \\(source, reader\\)"):
        fl.routes(model := tiny("gpt2"), model.task, "w", between=("x", "query"))
    with pytest.raises(ValueError, match="Unknown source"):
        fl.routes(model, model.task, "w", between=[("labels", "query")])


def test_a_pattern_that_is_only_shown_is_not_taken_for_cut():
    model = scrambled(tiny("gpt2"))
    point = model.blocks[0].attn.hook_pattern
    shown = []
    point.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    mix = model.blocks[0].attn._mix
    model.blocks[0].attn._mix = lambda q, k, v, *rest: (mix(q, k, v, *rest), shown[-1] @ v)[1]
    with pytest.raises(ValueError, match="does not go on to use"):
        fl.routes(model, model.task, "w", n_episodes=16)


def verdict_on(name, **options):
    known = EXAM[name]()
    audit = fl.audit(known.model, known.task, known.latent, split=known.split, **QUIET | options)
    return known, audit, audit.verdicts[known.latent]


@pytest.mark.slow
def test_the_construction_is_distributed():
    task = fl.make_task("hidden_factor", factor_sizes=(4, 4, 4), items="one_hot", n_context=10)
    model = fl.make_model("constructed", task)
    verdict = fl.audit(model, task, "factor", n_episodes=512, **QUIET).verdicts["factor"]
    assert (verdict.mechanism, verdict.used, verdict.sites) == ("distributed", None, ())
    assert verdict.direct.high < 0.4


@pytest.mark.slow
def test_an_lstm_is_not_said_to_go_back_to_the_examples():
    task = fl.make_task("linear_regression", dim=1, n_context=6)
    model = fl.make_model("lstm", task, n_layers=1, d_model=32)
    fl.train(model, task, steps=300, lr=0.01, progress=False)
    verdict = fl.audit(model, task, "w", n_episodes=512, **QUIET).verdicts["w"]
    assert verdict.response.low > 0.5
    assert verdict.mechanism in (None, "summary")
    assert verdict.mechanism or "inside" in verdict.text or "own token" in verdict.text


@pytest.mark.slow
def test_a_summary_that_moves_is_swapped_wherever_it_is(tmp_path):
    case = blind_designs.wandering_host(0)
    audit = fl.audit(case.model, case.task, "w", progress=False)
    audit.save(tmp_path)
    verdict = fl.load(tmp_path).verdicts["w"]
    assert (verdict.mechanism, verdict.sites) == ("summary", audit.verdicts["w"].sites)
    assert verdict.probe.score > 0.95
    base, source, target = case.task.counterfactuals(64, "w", seed=1)
    swapped = case.model.run_with_hooks(base, fwd_hooks=[verdict.subspace.hook(case.model, source)])
    assert (swapped - target.y_query).square().mean() < 0.02 * target.y_query.var()
    assert fl.das(case.model, case.task, "w", sites=fl.Joint(verdict.sites), steps=5).effect > 0.9


def relayed(share_direct):
    """Each of three blocks puts a third of the weights on a separator, and the next one reads that."""
    task, slots = fl.make_task("linear_regression", dim=3, n_context=12), blind_designs

    def step(stream, n, q):
        w = slots.ridge(stream[:, :n, :3], stream[:, :n, slots.Y][..., :1])
        read = slots.dot(stream[:, -q:, :3], stream[:, [n], slots.HELD][..., :3])
        is_first = ~stream[:, [n], slots.HELD].abs().gt(1e-4).any(-1, keepdim=True)
        direct = share_direct * is_first * slots.dot(stream[:, -q:, :3], w)
        answer = stream[:, -q:, slots.ANSWER][..., :1] + (1 - share_direct) * read / 3 + direct
        return slots.put(
            slots.put(stream, [n], slots.HELD, w), slice(-q, None), slots.ANSWER, answer
        )

    def positions(n, q):
        return {"y": range(n), "query": range(n + 1, n + 1 + q)}

    return slots.build(0, task, [step] * 4, gap=1, positions=positions), task


@pytest.mark.slow
@pytest.mark.parametrize("share_direct", [0, 0.2])
def test_a_token_that_is_read_in_several_layers_is_swapped_in_all(share_direct):
    model, task = relayed(share_direct)
    verdict = fl.audit(model, task, "w[0]", n_episodes=512, **QUIET).verdicts["w[0]"]
    assert verdict.mechanism == "summary"
    assert set(verdict.sites) == {fl.Site(f"blocks.{n}.hook_resid_post", -2) for n in range(3)}
    assert verdict.site == verdict.sites[0]
    assert verdict.isolated
    together, alone = (
        fl.das(model, task, "w[0]", sites=s, steps=20)
        for s in (fl.Joint(verdict.sites), verdict.site)
    )
    assert together.effect > 0.9 > 0.7 > alone.effect
    assert ("second route" in verdict.text) == (share_direct > 0)


@pytest.mark.slow
def test_a_summary_that_is_encoded_with_the_query_is_not_called_examples():
    case = blind_designs.keyed_by_query(0)
    verdict = fl.audit(case.model, case.task, "w", n_episodes=512, **QUIET).verdicts["w"]
    assert (verdict.mechanism, verdict.used) == (None, None)
    assert "query's own token" in verdict.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "follows"), [("cue_from_products", True), ("cue_decoded_only", False)]
)
def test_a_latent_that_g_ignores_is_judged_by_the_models_own_answers(name, follows):
    _, audit, verdict = verdict_on(name, n_episodes=512, maps=True)
    assert (verdict.spurious, verdict.used) == (follows, follows)
    assert verdict.mechanism == ("evidence" if follows else "ignored")
    assert verdict.decodable
    assert ("although g ignores it" in repr(audit)) == follows


@pytest.mark.long
@pytest.mark.parametrize("name", [each for each in EXAM if each != "mostly_evidence"])
def test_no_verdict_of_the_exam_is_wrong(name):
    known, _, verdict = verdict_on(name)
    assert verdict.mechanism in {*known.acceptable, None}
