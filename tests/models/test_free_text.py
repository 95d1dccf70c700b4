"""Our hooks in a language model's own passes and generation, against hooks on the plain model."""

import pytest
import torch
from outsiders import language_model, relation, state_of

import factorlens as fl
from factorlens.core.batch import NoSuchPositionError

HOOK = "blocks.0.hook_resid_post"
TEXTS = [" go:", " be: was\n understand:", " mix: fused\n hop:"]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
QUICK = {"sites": HOOK, "n_episodes": 16, "controls": False}
SCALE = 4

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["gpt2", "llama", "hooked_transformer"])
def model(request, tmp_path_factory):
    own = language_model(request.param, tmp_path_factory.mktemp("model"))
    # GPT-2 pads with its start token. In TransformerLens 2, `generate` fails with a pad of 0.
    own.tokenizer.pad_token = own.tokenizer.bos_token if request.param == "gpt2" else "~"
    if request.param == "hooked_transformer":
        own.cfg.tokenizer_prepends_bos = False
    return fl.wrap(own, relation(), untrained=False)


@pytest.fixture(scope="module")
def vector(model):
    return fl.task_vector(model, model.task, 1, mode="add", **QUICK)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def needs_hugging_face(model):
    if not hasattr(model.model, "original_model"):
        pytest.skip("This is for a TransformerBridge")


def at_column(vector, column):
    def add(value, hook):
        value = value.clone()
        value[:, column] += SCALE * vector.vector
        return value

    return HOOK, add


def greedy(own, tokens, hook):
    for _ in range(GREEDY["max_new_tokens"]):
        logits = own.run_with_hooks(tokens, fwd_hooks=[hook])
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    return tokens


def streams(own, run):
    """The last block's output at the last token of each pass."""
    seen = []
    with own.hooks([("blocks.1.hook_resid_post", lambda value, hook: seen.append(value[:, -1]))]):
        run()
    return torch.stack(seen, 1)


@pytest.mark.parametrize("has_cache", [True, False])
@pytest.mark.parametrize("position", [None, 0, 2, -2])
def test_generating_changes_only_the_prompts_token(model, vector, position, has_cache):
    own, before = model.model, state_of(model.model)
    site = fl.Site(HOOK, position)
    for hook in (vector.hook(each, site=site, scale=SCALE) for each in (model, None)):
        for tokens in map(own.to_tokens, TEXTS[:2]):  # a hook keeps nothing of the last text
            plain = at_column(vector, (-1 if position is None else position) % tokens.shape[1])
            expected = streams(own, lambda: greedy(own, tokens, plain))  # noqa: B023
            with own.hooks([hook]):
                options = {**GREEDY, "use_past_kv_cache": has_cache}
                found = streams(own, lambda: own.generate(tokens, **options))  # noqa: B023
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert state_of(own) == before


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("position", [None, 1])
def test_a_padded_batch_equals_its_texts_alone(model, vector, side, position, monkeypatch):
    own = model.model
    monkeypatch.setattr(own.tokenizer, "padding_side", side)
    hook = vector.hook(model, site=fl.Site(HOOK, position), scale=SCALE)
    batch = own.run_with_hooks(TEXTS, fwd_hooks=[hook])
    for row, tokens in zip(batch, map(own.to_tokens, TEXTS), strict=True):
        (alone,) = own.run_with_hooks(tokens, fwd_hooks=[at_column(vector, position or -1)])
        unpadded = row[: len(alone)] if side == "right" else row[-len(alone) :]
        torch.testing.assert_close(unpadded, alone, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(alone, own(tokens)[0], atol=0.01)


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_batch_is_generated_as_its_texts_are_alone(model, vector, has_cache):
    needs_hugging_face(model)
    own, hook = model.model, vector.hook(model, scale=SCALE)
    prompts = list(map(own.to_tokens, TEXTS))
    expected = torch.cat(
        [
            streams(own, lambda x=x: greedy(own, x, at_column(vector, x.shape[1] - 1)))
            for x in prompts
        ]
    )
    tokens = own.to_tokens(TEXTS, padding_side="left")
    mask = torch.arange(tokens.shape[1], 0, -1) <= torch.tensor([[x.shape[1]] for x in prompts])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    for run in (
        lambda: own.generate(TEXTS, use_past_kv_cache=has_cache, **GREEDY),
        lambda: own.original_model.generate(
            tokens, attention_mask=mask.long(), use_cache=has_cache, **options
        ),
    ):
        with own.hooks([hook]):
            torch.testing.assert_close(streams(own, run), expected, atol=1e-4, rtol=1e-4)


def test_start_tokens_that_are_also_the_pad_token_count_as_text(model, vector):
    own, tokens = model.model, torch.tensor([[0, 0, 5, 6], [0, 0, 7, 8]])
    found = own.run_with_hooks(tokens, fwd_hooks=[vector.hook(site=fl.Site(HOOK, 2), scale=SCALE)])
    torch.testing.assert_close(found, own.run_with_hooks(tokens, fwd_hooks=[at_column(vector, 2)]))


def test_every_kind_of_hook_leaves_generated_tokens_alone(model):
    own, task = model.model, model.task
    source, tokens = task.sample(1, seed=0), own.to_tokens(TEXTS[1])
    subspace = fl.Subspace(basis=torch.eye(16)[:, :6], site=fl.Site(HOOK))
    for hook in (
        fl.patch(model, task, **QUICK).hook(model, source),
        fl.steer(model, task, "relation", 1, **{**QUICK, "n_episodes": 64}).hook(model),
        fl.erase(model, task, "relation", **{**QUICK, "n_episodes": 64}).hook(model),
        subspace.hook(model, source),
    ):
        edited = []
        keep = HOOK, lambda value, hook, edited=edited: edited.append(value[:, -1])
        own.run_with_hooks(tokens, fwd_hooks=[keep, hook, keep])
        assert not torch.allclose(*edited, atol=1e-3)

        def put(value, hook, edited=edited):
            return value.index_copy(1, torch.tensor([tokens.shape[1] - 1]), edited[1][:, None])

        expected = streams(own, lambda put=put: greedy(own, tokens, (HOOK, put)))
        with own.hooks([hook]):
            found = streams(own, lambda: own.generate(tokens, **GREEDY))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_hook_finds_the_readout_under_any_wrapping(model, vector):
    lists = [(x, x.upper() * 3) for x in ("go", "be", "understand", "quiz", "zigzag", "hop")]
    task = fl.make_task("text_relations", relations=lists, n_context=2, held_out=0)
    other = fl.wrap(model.model, task, untrained=False)

    def score(hooks):
        with model.model.hooks(hooks):
            options = {"n_episodes": 16, "context_lengths": [], "controls": False}
            return fl.evaluate(other, task, metric="log_prob", **options).score

    expected = score([vector.hook(other, scale=SCALE)])
    assert abs(expected - score([])) > 0.01
    for wrapped in (model, None):
        assert score([vector.hook(wrapped, scale=SCALE)]) == pytest.approx(expected, abs=1e-5)


def test_what_cannot_be_placed_is_refused(model, vector):
    needs_hugging_face(model)
    own, tokens = model.model, model.model.to_tokens(TEXTS[0])
    with own.hooks([vector.hook(model)]):
        cache = own.original_model(tokens, use_cache=True).past_key_values
        with pytest.raises(ValueError, match="key-value cache"):
            own(tokens[:, -1:], past_key_values=cache)
        with pytest.raises(ValueError, match="attention_mask"):
            own.original_model(own.to_tokens(TEXTS))
    beyond = vector.hook(model, site=fl.Site(HOOK, tokens.shape[1]))
    with pytest.raises(NoSuchPositionError, match="shortest prompt"):
        own.run_with_hooks(TEXTS, fwd_hooks=[beyond])
