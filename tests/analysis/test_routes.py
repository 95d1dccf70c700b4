"""Cuts between tokens, against attention computed by hand, and the verdicts that use them."""

import letters
import lookup
import pytest
import torch
from exam_models import EXAM
from outsiders import language_model, relation
from transformer_lens.hook_points import HookPoint

import blind_designs
import factorlens as fl
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.routes import AttentionCuts
from factorlens.analysis.token_groups import TokenGroups
from factorlens.models.nn.lens import HookedRootModule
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
    """Each of three blocks puts a third of the weights on a separator, for the next to read."""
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


def test_a_users_hook_on_the_heads_outputs_counts_once():
    def direct(name):
        model = fl.load("linear-regression-implicit")
        model.add_perma_hook(name, lambda z, hook: z.index_fill(2, torch.tensor(1), 1.0))
        return fl.routes(model, model.task, "w", between=[], n_episodes=64).score

    assert direct("blocks.2.attn.hook_z") == pytest.approx(direct("blocks.2.attn.hook_v"), abs=1e-4)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        names = ("q", "k", "v", "attn_scores", "pattern", "z")
        self.attn = torch.nn.ModuleDict({f"hook_{name}": HookPoint() for name in names})
        self.hook_resid_post = HookPoint()

    def attend(self, keys, values, mask):
        """With a query of 1."""
        own = self.attn
        keys, values = own.hook_k(keys[:, :, None]), own.hook_v(values[:, :, None])
        scores = own.hook_attn_scores(keys[:, None, None, :, 0, 0].where(mask, -torch.inf))
        return own.hook_z(
            torch.einsum("bhqk,bkhd->bqhd", own.hook_pattern(scores.softmax(-1)), values)
        )[:, :, 0]


class Relay(HookedRootModule):
    """Each layer copies the token before."""

    def __init__(self, n_layers):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Layer() for _ in range(n_layers))
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.setup()

    def forward(self, tokens):
        stream, places = tokens[..., None] * 2.0 - 1, torch.arange(tokens.shape[1])
        for block in self.blocks:
            before = places == (places[:, None] - 1).clamp(min=0)
            stream = block.hook_resid_post(block.attend(0 * stream, stream, before))
        return torch.cat([stream, -stream], -1) * self.scale


@pytest.mark.parametrize(("n_layers", "share"), [(2, 1), (3, 0)])
def test_a_relay_along_a_chain_is_not_direct(n_layers, share):
    plan = Plan.of(task := fl.make_task("rrxor"), "test", None, 64, 0)
    with borrowed(model := fl.wrap(Relay(n_layers), task), task):
        contrast = Contrast(model, effect_scorer(model, plan, None), Pairing("belief").draw(plan))
        found = AttentionCuts(contrast, TokenGroups(model, plan, None)).direct()
    assert found.score == pytest.approx(share, abs=1e-6)


class Smoother(Relay):
    """Each example reads the query's input, and the query takes a mean of their outputs."""

    def forward(self, tokens):
        is_query = torch.arange(tokens.shape[1]) == tokens.shape[1] - 1
        (first, second), (x, y) = self.blocks, tokens.split(2, -1)
        nearness = -2 * (x - first.attend(0 * y, x, is_query.expand(len(is_query), -1))).square()
        stream = first.hook_resid_post(torch.cat([y, nearness.sum(-1, keepdim=True)], -1))
        mean = second.attend(stream[..., 1:], stream[..., :1], ~is_query.expand(len(is_query), -1))
        return second.hook_resid_post(torch.cat([stream[..., :1], mean], -1))[:, -1:, 1:]


def test_examples_that_read_only_the_query_tell_each_other_nothing():
    def to_tokens(episodes):
        return torch.cat(
            [episodes.x, torch.nn.functional.pad(episodes.y_context, (0, 0, 0, 1))], -1
        )

    task = fl.make_task("linear_regression", dim=2, n_context=16)
    roles = {"x": range(16), "y": range(16), "query": -1}
    model = fl.wrap(
        Smoother(2),
        task,
        to_tokens=to_tokens,
        to_predictions=lambda out: out,
        positions=lambda _: roles,
    )
    found = fl.routes(model, task, "w", between=[])
    assert found.score == pytest.approx(1, abs=1e-4)
    assert found.controls["same_latent"] == pytest.approx(1, abs=1e-4)


def test_a_moving_summary_is_one_at_its_own_site_and_that_call_runs_again(tmp_path):
    known, options = blind_designs.wandering_host(0), {"maps": False, "progress": False}
    site = fl.audit(known.model, known.task, "w", n_episodes=256, **options).verdicts["w"].site
    again = fl.audit(known.model, known.task, "w", sites=site, n_episodes=256, **options)
    assert again.verdicts["w"].mechanism == "summary"
    again.save(tmp_path / "audit")
    opened = fl.load(tmp_path / "audit")
    names = {"fl": fl, "model": known.model, "task": known.task, "audit": opened}
    assert "one of" in str(site)
    assert eval(opened.origin["Call"], names).to_frame().equals(again.to_frame())


def test_scores_that_are_only_shown_are_refused():
    model = fl.wrap(Relay(2), task := fl.make_task("rrxor"))

    def attend(keys, values, mask, own=model.model.blocks[1].attn):
        keys, values = own.hook_k(values[:, :, None]), own.hook_v(values[:, :, None])
        own.hook_attn_scores(scores := keys[:, None, None, :, 0, 0].expand(-1, 1, len(mask), -1))
        pattern = own.hook_pattern(scores.softmax(-1))
        return own.hook_z(torch.einsum("bhqk,bkhd->bqhd", pattern, values))[:, :, 0]

    model.model.blocks[1].attend = attend
    with pytest.raises(ValueError, match="does not go on to use"):
        fl.routes(model, task, "belief")
