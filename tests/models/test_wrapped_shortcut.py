"""Wrapped models resume from a site's block, and get the answers of whole passes."""

from contextlib import ExitStack, contextmanager
from functools import wraps

import pytest
import torch
from outsiders import TEMPLATE, Regressor, language_model, relation, seeded, state_of

import factorlens as fl
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.runner import Runner
from factorlens.analysis.patch import Ablation
from factorlens.models import passes
from factorlens.models.wrapped import language
from factorlens.models.wrapped.foreign import is_bridge
from helpers import noise_like, regression

WORDS, NUMBERS = relation(n_context=5), regression(n_context=3)
PROMPTS, POINTS = WORDS.sample(7, seed=0), NUMBERS.sample(7, seed=0)
ROWS = torch.tensor([5, 0, 3, 3, 6])
FIRST, LAST = (f"blocks.{layer}.hook_resid_post" for layer in range(2))
READOUT = fl.Site(FIRST, "readout")


@pytest.fixture(scope="module", params=["hooked_transformer", "gpt2", "llama", "mistral"])
def own(request, tmp_path_factory):
    return language_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(own):
    return fl.wrap(own, WORDS, template=TEMPLATE)


def wrapped(own, **options):
    defaults = {
        "to_tokens": lambda episodes: (episodes.x, episodes.y),
        "to_predictions": lambda output: output[:, ::2],
        "positions": lambda episodes: {"query": range(6, 6 + 2 * episodes.n_query, 2)},
    }
    return fl.wrap(own.eval(), NUMBERS, **{**defaults, **options})


@contextmanager
def counting(own):
    """How many tokens each block ran on. Hooks would count as the user's, so they come late."""
    widths = {}
    with ExitStack() as stack:
        for number, block in enumerate(own.blocks):

            def count(module, inputs, number=number):
                widths[number] = inputs[0].shape[1]

            stack.enter_context(block.ln1.register_forward_pre_hook(count))
        yield widths


def both(model, episodes, sites):
    with borrowed(model):
        return [
            Runner(model, model.task, model.prepare(episodes), edit=edited, read=sites)
            for edited in (sites, ())
        ]


def compare(short, whole, site, rows=ROWS):
    """Asserts equal answers and gradients, and returns the tokens that each block ran on."""
    outcomes = []
    for reruns in (whole, short):
        vectors = whole.vectors(site).roll(1, 0)[rows].requires_grad_()
        with borrowed(short.model), torch.enable_grad(), counting(short.model.model) as widths:
            answers = reruns.patched(site, vectors, rows)
        if answers.requires_grad:
            answers[..., 0].sum().backward()
        outcomes.append((reruns.unchanged, answers, vectors.grad))
    torch.testing.assert_close(*outcomes, atol=2e-5, rtol=1e-4)
    return widths


def test_prompts_run_only_the_blocks_and_tokens_after_the_site(own, model, monkeypatch):
    monkeypatch.setattr(language, "_TOKENS_PER_PASS", 250)  # recorded passes differ in width
    lengths = model.locate(READOUT, PROMPTS).positions + 1
    width = int(lengths[ROWS].max())
    last = int((lengths - model.locate(fl.Site(FIRST, "last_example"), PROMPTS).positions).max())
    expected = {
        READOUT: {1: 1},
        fl.Site(LAST, "readout"): {},
        fl.Site(FIRST, "query"): {1: 2},
        fl.Site(FIRST, (-3, -1)): {1: 3},
        fl.Site(FIRST, "last_example"): {1: last},
        fl.Site(FIRST, "separator"): {1: width},
        fl.Site(FIRST, 0): {1: width},
        fl.Site("hook_embed", "query"): {0: 2, 1: 2},
        fl.Site("hook_embed", "y"): {0: width, 1: width},
        fl.Site("blocks.1.attn.hook_k", "query", head=0): {1: 2},
        fl.Site("blocks.0.attn.hook_z", "readout", head=1): {0: 1, 1: 1},
        fl.Joint([READOUT, fl.Site("blocks.1.hook_resid_mid", -4)]): {1: 4},
        fl.Joint([fl.Site("blocks.0.hook_mlp_out", -1), fl.Site(FIRST, "y")]): {0: width, 1: width},
    }
    before = state_of(own)
    short, whole = both(model, PROMPTS, list(expected))
    for site, widths in expected.items():
        widths = widths if is_bridge(own) else dict.fromkeys(widths, width)
        assert compare(short, whole, site) == widths, site
    compare(short, whole, READOUT, lengths.argmin()[None])
    assert state_of(own) == before


def test_an_ablation_of_every_token_sees_them_all(model):
    with borrowed(model):
        runner = Runner(model, WORDS, model.prepare(PROMPTS), edit=[fl.Site(FIRST), READOUT])
        ablation = Ablation(fl.Site(FIRST), noise := noise_like(torch.empty(1, 1, 16)), by_role={})
        hook = FIRST, lambda value, hook: noise.expand_as(value)
        [(_, answers)] = runner.run({"ablated": [ablation]})
        torch.testing.assert_close(answers, model.run_with_hooks(PROMPTS, fwd_hooks=[hook]))


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("hook_embed", [0, 1]), (FIRST, [0, 1]), ("blocks.1.hook_mlp_out", [1])],
)
def test_a_users_hook_acts_once_and_on_every_token(own, model, name, blocks):
    shapes = []

    def shift(value, hook):
        shapes.append(value.shape)
        return value + torch.linspace(0, 1, 16)

    with own.hooks([(name, shift)]):
        sites = [READOUT, fl.Site(LAST, "readout")]
        short, whole = both(model, PROMPTS, sites)
        for site in sites:
            shapes.clear()
            assert list(compare(short, whole, site)) == blocks
            assert shapes == [(*model.to_tokens(PROMPTS[ROWS]).shape, 16)] * 2


def test_a_torch_hook_counts_as_the_users(own, model):
    with own.blocks[0].mlp.register_forward_hook(lambda *seen: None):
        assert model.prepare(PROMPTS).shortcut([READOUT]) is None


def test_a_replaced_forward_counts_as_the_users(own, model, monkeypatch):
    forward = own.blocks[0].forward
    disguised = wraps(forward)(lambda *arguments, **options: forward(*arguments, **options))
    monkeypatch.setitem(vars(own.blocks[0]), "forward", disguised)
    assert model.prepare(PROMPTS).shortcut([READOUT]) is None


def test_ablation_and_several_queries_take_whole_passes(model):
    assert model.prepare(WORDS.sample(4, n_query=2, seed=0)).shortcut([READOUT]) is None
    with model.ablate_attention():
        assert model.prepare(PROMPTS).shortcut([READOUT]) is None


def test_it_keeps_only_what_fits(model, monkeypatch):
    batch = model.prepare(PROMPTS)
    monkeypatch.setattr(passes, "free_memory", lambda device: 0)
    assert batch.shortcut([READOUT]) is None
    free = iter([0] * is_bridge(model.model) + [10**9])
    monkeypatch.setattr(passes, "free_memory", lambda device: next(free))
    assert not batch.shortcut([READOUT]).skips_context(READOUT)


def test_a_model_that_misuses_the_cache_only_skips_blocks(own, model, monkeypatch):
    forward = type(own).forward

    def forgetful(self, *arguments, position_ids=None, attention_mask=None, **options):
        return forward(self, *arguments, **options)

    monkeypatch.setattr(type(own), "forward", forgetful)
    width = model.to_tokens(PROMPTS[ROWS]).shape[1]
    assert compare(*both(model, PROMPTS, [READOUT]), READOUT) == {1: width}


def test_an_exception_leaves_the_model_as_it_was(own, model):
    before, short = state_of(own), model.prepare(PROMPTS).shortcut([READOUT])
    unchanged = short.record(PROMPTS, torch.arange(len(PROMPTS)))
    with pytest.raises(ZeroDivisionError), own.hooks([(FIRST, lambda value, hook: 1 / 0)]):
        short.resume(READOUT, ROWS)
    assert state_of(own) == before
    torch.testing.assert_close(model.predict(PROMPTS), unchanged)


@pytest.mark.parametrize("n_query", [1, 2])
def test_a_users_own_model_skips_blocks(n_query):
    sites = [READOUT, fl.Site(LAST, 6), fl.Site("blocks.1.hook_attn_out", (2, 6))]
    episodes = NUMBERS.sample(7, n_query=n_query, seed=0)
    short, whole = both(wrapped(seeded(Regressor)), episodes, sites)
    assert [list(compare(short, whole, site)) for site in sites] == [[1], [], [1]]


def stash(block, resid):
    block.stashed = resid.mean(1, keepdim=True).sign()
    return block.plain(resid)


def through_an_attribute(own, resid):
    return own.blocks[1](own.blocks[0](resid)) + own.blocks[0].stashed


def with_a_long_skip(own, resid):
    first = own.blocks[0](resid)
    return own.blocks[1](first) + first


def looped(own, resid):
    return own.blocks[1](own.blocks[0](own.blocks[0](resid)))


def in_another_order(own, resid):
    return own.blocks[0](own.blocks[1](resid))


def in_turn(own, resid):
    return own.blocks[1](own.blocks[0](resid))


def ignoring_its_point(block, resid):
    resid = resid + block.ln1(resid).cumsum(1)
    block.hook_resid_post(resid)
    return resid


def going_on_after_its_point(block, resid):
    return block.hook_resid_post(resid + block.ln1(resid).cumsum(1)).mul_(2)


def rebuilt(body, first_block=None):
    class Rebuilt(Regressor):
        def forward(self, x, y):
            return self.out(
                body(self, self.embed(torch.stack([x, y.expand_as(x)], 2).flatten(1, 2)))
            )

    own = seeded(Rebuilt)
    if first_block:
        plain = type(own.blocks[0])
        own.blocks[0].__class__ = type(
            "Odd", (plain,), {"forward": first_block, "plain": plain.forward}
        )
    return wrapped(own)


@pytest.mark.parametrize(
    ("body", "first_block", "blocks"),
    [
        (through_an_attribute, stash, [[0, 1], [0, 1]]),
        (with_a_long_skip, None, [[1], [0, 1]]),
        (in_another_order, None, [[0, 1], [0, 1]]),
        (in_turn, ignoring_its_point, [[0, 1], []]),
        (in_turn, going_on_after_its_point, [[0, 1], []]),
    ],
)
def test_blocks_that_are_not_a_plain_chain_still_run(body, first_block, blocks):
    sites = [READOUT, fl.Site(LAST, "readout")]
    short, whole = both(rebuilt(body, first_block), POINTS, sites)
    assert [sorted(compare(short, whole, site)) for site in sites] == blocks


def test_a_block_that_runs_twice_is_not_skipped():
    assert rebuilt(looped).prepare(POINTS).shortcut([fl.Site(LAST, "readout")]) is None


def test_rows_that_are_padded_to_another_width_run_whole():
    def padded(episodes):
        n = int((episodes.x == POINTS.x[6]).all(2).all(1).any())  # one episode is "longer"
        return tuple(torch.nn.functional.pad(v, (0, 0, n, 0)) for v in (episodes.x, episodes.y))

    model = wrapped(
        seeded(Regressor),
        to_tokens=padded,
        to_predictions=lambda output: output[:, -2:-1],
        positions={"query": -2},
    )
    compare(*both(model, POINTS, [READOUT]), READOUT, torch.tensor([1, 2]))
