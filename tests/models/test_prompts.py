"""`wrap` with a template, on tiny random language models."""

from dataclasses import replace

import pytest
import torch
from outsiders import BOS, TEMPLATE, language_model, relation, state_of

import factorlens as fl
from factorlens.analysis.engine.runner import collect
from factorlens.models.wrapped import language
from helpers import regression, write_treebank

TASK = relation()
EPISODES, SOURCE = (TASK.sample(6, n_query=2, seed=seed) for seed in (0, 1))
FIRST = "blocks.0.hook_resid_post"
ROLES = ("x", "y", "query", "readout")


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=0)


@pytest.fixture(scope="module", params=["hooked_transformer", "gpt2", "llama"])
def own(request, tmp_path_factory):
    return language_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(own):
    return fl.wrap(own, TASK, template=TEMPLATE)


def one_query(episodes, query):
    rows = slice(query, query + 1)
    queries = {"x_query": episodes.x_query[:, rows], "y_query": episodes.y_query[:, rows]}
    return replace(episodes, factors={}, **queries)


def encode(own, text):
    return own.tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("n_context", [0, 3])
def test_a_batch_equals_the_bare_model_on_each_prompt_alone(own, model, n_context):
    episodes = TASK.sample(6, n_context=n_context, n_query=2, seed=0)
    predictions, cache = model.run_with_cache(episodes, names_filter=FIRST)
    readouts = model.locate(fl.Site(FIRST), episodes).positions
    first_tokens, lengths = [encode(own, " " + label)[0] for label in TASK.labels], set()
    for row, verbs in enumerate(TASK.texts(episodes)):
        answers = [TASK.labels[label] for label in episodes.y_context[row]]
        context = "".join(f" {x}: {y}\n" for x, y in zip(verbs, answers, strict=False))
        for query, verb in enumerate(verbs[n_context:]):
            tokens = encode(own, f"{BOS}{context} {verb}:")
            logits, alone = own.run_with_cache(torch.tensor([tokens]), names_filter=FIRST)
            close(predictions[row, query], logits[0, -1].log_softmax(-1)[first_tokens])
            close(cache[FIRST][row, readouts[row, query]], alone[FIRST][0, -1])
            lengths.add(len(tokens))
    assert len(lengths) > 2


@pytest.mark.parametrize("template", [TEMPLATE, "Q: {x} {{?}}\nA: {y}\n\n", " {x} {y}"])
def test_a_role_is_the_last_token_of_its_item(own, template):
    model = fl.wrap(own, TASK, template=template)
    tokens, texts = model.to_tokens(EPISODES), TASK.texts(EPISODES)
    answers = [[TASK.labels[label] for label in row] for row in EPISODES.y]
    cue = template[template.index("{x}") + 3 : template.index("{y}")].format().rstrip(" ")
    for role in ROLES:
        _, positions, items = model.locate(fl.Site(FIRST, role), EPISODES)
        assert items.tolist() == ([0, 1, 2] * 2 if role in "xy" else [3, 4])
        for row in range(len(EPISODES)):
            for position, item in zip(positions[row], items, strict=True):
                word = (answers if role == "y" else texts)[row][item]
                so_far = own.tokenizer.decode(tokens[row, : position + 1])
                assert so_far.endswith(" " + word + (cue if role == "readout" else ""))


@pytest.mark.parametrize(
    ("template", "own_tokens"),
    [(TEMPLATE, ":\n"), ("Q: {x} =\nA> {y}\n", ">:"), (" {x} {y};", ";"), (" {x} {y}", "")],
)
def test_separators_are_the_start_token_and_the_last_before_each_item(own, template, own_tokens):
    model, episodes = fl.wrap(own, TASK, template=template), one_query(EPISODES, 0)
    batch, n = model.prepare(episodes), len(own_tokens)
    _, positions, items = batch.locate(fl.Site(FIRST, "separator"))
    assert items.tolist() == [-1, *sorted([0, 1, 2] * n)]
    for tokens in batch.tokens().gather(1, positions):
        assert own.tokenizer.decode(tokens) == BOS + own_tokens * 3
    x, y, last = (batch.locate(fl.Site(FIRST, role)) for role in ("x", "y", "last_example"))
    parts = x.positions[:, 2:], y.positions[:, 2:], positions[:, 1 + 2 * n :]
    assert torch.equal(last.positions, torch.cat(parts, dim=1))
    assert not batch.has_fixed_layout
    empty = model.prepare(episodes.without_context())
    assert empty.locate(fl.Site(FIRST, "separator")).items.tolist() == [-1]
    with pytest.raises(ValueError, match="example's x or y"):
        empty.locate(fl.Site(FIRST, "last_example"))


def test_token_indices_count_within_each_prompt(model):
    def at(position):
        return model.locate(fl.Site(FIRST, position), EPISODES)

    assert torch.equal(at(-1).positions, at("readout").positions)
    assert torch.equal(at(-2).positions, at("query").positions)
    assert not model.to_tokens(EPISODES).gather(1, at(0).positions).any()
    assert at(2).items.tolist() == [-1, -1]
    with pytest.raises(ValueError, match="shortest prompt"):
        at(200)


def test_the_tokens_hold_no_query_label(model):
    other = replace(EPISODES, y_query=SOURCE.y_query)
    assert torch.equal(model.to_tokens(other), model.to_tokens(EPISODES))


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("hook", "head"), [(FIRST, None), ("blocks.0.attn.hook_z", 1)])
def test_a_batched_intervention_equals_one_at_a_time(model, role, hook, head):
    basis = torch.eye(16 if head is None else 8)[:, :5]
    subspace = fl.Subspace(basis=basis, site=fl.Site(hook, role, head=head))

    def patched(base, source):
        return model.run_with_hooks(base, fwd_hooks=[subspace.hook(model, source)])

    together = patched(EPISODES, SOURCE)
    assert not torch.allclose(together, model(EPISODES), atol=1e-4)
    for row, query in [(0, 0), (2, 1), (5, 1)]:
        alone = patched(*(one_query(each[row], query) for each in (EPISODES, SOURCE)))
        close(together[row, query], alone[0, 0])


def test_a_hook_has_the_name_that_it_was_added_under(model):
    expected, cache = model.run_with_cache(EPISODES)
    assert cache["z", 1].shape == (*model.to_tokens(EPISODES).shape, 2, 8)
    close(expected, model(EPISODES))
    names = []

    def restore(value, hook):
        names.append((hook.name, hook.layer()))
        return cache[hook.name]

    close(model.run_with_hooks(EPISODES, fwd_hooks=[(FIRST, restore)]), expected)
    assert names == [(FIRST, 0)]


def test_memory_is_bounded(own, model, monkeypatch):
    shapes, expected = [], model(EPISODES)
    monkeypatch.setattr(language, "_TOKENS_PER_PASS", 1)
    with own.register_forward_hook(lambda module, inputs, logits: shapes.append(logits.shape[:2])):
        close(model.predict(EPISODES), expected)
        assert shapes == [(2, 1)] * 6
        collect(model, EPISODES, [fl.Site(FIRST)])
        assert shapes[6:] == [(2, 1)] * 6
        with own.hooks([(FIRST, lambda value, hook: None)]):  # a user's hook changes nothing
            collect(model, EPISODES, [fl.Site(FIRST)])
        assert shapes[12:] == [(2, 1)] * 6
    with own.unembed.register_forward_hook(
        lambda module, inputs, logits: shapes.append(logits.shape)
    ):
        close(model(EPISODES), expected)
    assert shapes[-1][1] > 1


def test_a_pass_inside_a_pass_is_refused(model):
    calls = []

    def rerun(value, hook):
        if not calls:
            calls.append(hook)
            model(SOURCE[0])

    with pytest.raises((RuntimeError, IndexError)):
        model.run_with_hooks(EPISODES, fwd_hooks=[(FIRST, rerun)])


@pytest.mark.parametrize("mode", ["zero", "identity"])
def test_ablation_cuts_tokens_off_from_each_other(own, model, mode):
    same_length = replace(EPISODES, x_context=EPISODES.x_context.flip(1))
    assert not torch.allclose(model(EPISODES), model(same_length), atol=1e-4)
    with model.ablate_attention(mode):
        close(model(EPISODES), model(same_length))
        cache = model.run_with_cache(EPISODES)[1]
        with pytest.raises(ValueError, match="inside attention"):
            collect(model, EPISODES, [fl.Site("blocks.0.attn.hook_z")])
    passed_on = own.blocks[1].ln1(cache["resid_pre", 1]) * (mode == "identity")
    close(cache["attn_out", 1], passed_on)
    close(cache["resid_mid", 1], cache["resid_pre", 1] + passed_on)


def test_the_users_state_survives_analyses_that_finish_or_raise(own, model):
    options, calls = {"n_episodes": 32, "controls": False}, []
    score, fingerprint = fl.evaluate(model, TASK, **options).score, model.fingerprint()
    expected = fl.probe(model, TASK, "relation", **options).to_frame()

    def count(value, hook):
        calls.append(hook)
        if len(calls) > 1000:
            raise ZeroDivisionError

    first = next(own.parameters()).requires_grad_(False)
    try:
        with own.train().hooks(fwd_hooks=[(FIRST, count)]):
            before = state_of(own)
            assert fl.evaluate(model, TASK, **options).score == score
            assert fl.probe(model, TASK, "relation", **options).to_frame().equals(expected)
            fl.das(model, TASK, "relation", sites=FIRST, n_query=2, steps=2, **options)
            assert calls
            calls += [None] * 1000
            with pytest.raises(ZeroDivisionError):
                fl.probe(model, TASK, "relation", ablate_attention="identity", **options)
            assert state_of(own) == before
    finally:
        first.requires_grad_(True)
        own.eval()
    assert model.fingerprint() == fingerprint


def test_the_fingerprint_covers_the_attention_weights(own, model):
    attention, before = own.blocks[1].attn, model.fingerprint()
    weight = attention.q.weight if hasattr(attention, "q") else attention.W_Q
    weight.data.neg_()
    assert model.fingerprint() != before
    weight.data.neg_()
    assert model.fingerprint() == before


def test_sst_through_prompts(own, tmp_path):
    task = fl.make_task("sst", data=write_treebank(tmp_path), n_context=2)
    with pytest.raises(ValueError, match="Pass labels= as a list of 3 words"):
        fl.wrap(own, task, template=TEMPLATE, labels=["bad", "good"])
    words = ["bad", "okay", "good"]
    model = fl.wrap(own, task, template="{x} = {y}\n", labels=words)
    episodes = task.sample(3, split="test", seed=0)
    (first, second, query), labels = task.texts(episodes)[0], episodes.y_context[0]
    prompt = f"{BOS}{first} = {words[labels[0]]}\n{second} = {words[labels[1]]}\n{query} ="
    assert own.tokenizer.decode(model.to_tokens(episodes[0])[0]) == prompt
    assert (
        own.tokenizer.decode(model.to_tokens(episodes[0].without_context())[0]) == f"{BOS}{query} ="
    )
    close(model(episodes), torch.cat([model(episodes[row]) for row in range(3)]))
    assert fl.icl_score(model, task, n_episodes=16).metric == "accuracy_gain"


def test_a_prompt_that_is_too_long_is_refused(own):
    model = fl.wrap(own, TASK, template="-" * 80 + TEMPLATE)
    with pytest.raises(ValueError, match="takes at most 256"):
        model(EPISODES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"labels": ["gone", *TASK.labels[:-1]]},
            "'gone' and 'go' both start with the token ' go'",
        ),
        ({"labels": ["7", *TASK.labels[1:]]}, "no one position predicts both"),
        ({"labels": ["go"]}, "list of 24 words"),
        ({"template": "{x}: g{y}\n", "labels": ["o", *TASK.labels[1:]]}, "a token of its own"),
        ({"template": "{y}: {x}\n"}, "one example"),
        ({"template": "{x}: {y}\n{x}:"}, "one example"),
        ({"template": "{x}: {y"}, "one example"),
        ({"template": "{x}: {y}"}, "run into each other"),
        ({"task": regression()}, "not a text task"),
    ],
)
def test_bad_options_are_named(own, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.wrap(own, **{"task": TASK, "template": TEMPLATE, **options})


def test_a_model_that_is_not_causal_is_refused(own, monkeypatch):
    monkeypatch.setattr(own.cfg, "attention_dir", "bidirectional")
    with pytest.raises(ValueError, match="causal"):
        fl.wrap(own, TASK, template=TEMPLATE)


def test_analyses_keep_a_language_models_passes_small(tmp_path, monkeypatch):
    monkeypatch.setattr(language, "_TOKENS_PER_PASS", 400)
    model, task, sizes = language_model("gpt2", tmp_path), relation(), []
    model.original_model.register_forward_hook(lambda *seen: sizes.append(len(seen[-1].logits)))
    wrapped = fl.wrap(model, task, template=TEMPLATE)
    fl.probe(wrapped, task, "relation", n_episodes=64, controls=False)
    fl.patch(wrapped, task, n_episodes=64, controls=False)
    fl.das(wrapped, task, "relation", n_episodes=64, steps=1, controls=False)
    assert 2 < max(sizes) < 16
