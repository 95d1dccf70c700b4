"""Interventions on a tiny model whose answers differ only after their first token, or in length."""

import random
from functools import partial

import pytest
import torch
import transformers
from outsiders import BOS, make_tokenizer, needs_bridge, seeded
from plain_language import answers_of, encode, prompts_of

import factorlens as fl
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.scorers import WholeAnswers
from factorlens.analysis.evaluate import episodes_seed
from factorlens.core.batch import Grades

pytestmark = pytest.mark.slow

LETTERS = "abcdefghijklmnop"
TEMPLATE = "{x}>{y}\n"
RULES = {
    "one": lambda x: x + "1",
    "two": lambda x: x + "2",
    "long": lambda x: x + "13",
    "capital": str.upper,
}
LAYERS = [f"blocks.{layer}.hook_resid_post" for layer in range(2)]
LAST = fl.Site(LAYERS[-1], "readout")


def task_of(*names, **options):
    lists = {name: [(x, RULES[name](x)) for x in LETTERS] for name in names}
    return fl.make_task("text_relations", relations=lists, n_context=2, held_out=0, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Llama, so that an embedding holds no position."""
    needs_bridge()
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("learner")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, num_attention_heads=4, **sizes
    )
    model, draw = seeded(transformers.LlamaForCausalLM, config), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.95))
    for _ in range(250):
        texts = [
            BOS + "".join(TEMPLATE.format(x=x, y=rule(x)) for x in draw.sample(LETTERS, 6))
            for rule in [*RULES.values()] * 6
        ]
        tokens = torch.tensor([encode(tokenizer, text)[:20] for text in texts])
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def bridge(folder):
    return needs_bridge().boot_transformers(folder, device="cpu").eval()


def wrapped(bridge, *names):
    task = task_of(*names)
    return fl.wrap(bridge, task, template=TEMPLATE, untrained=False), task


def tokens_of(tokenizer, task, episodes):
    return [encode(tokenizer, text) for text in prompts_of(task, episodes, TEMPLATE, BOS)]


def logits_of(plain, tokens, edit=lambda stream: None, layer=0):
    def hook(module, inputs, output):
        edit((output[0] if isinstance(output, tuple) else output)[0])

    with plain.model.layers[layer].register_forward_hook(hook):
        return plain(torch.tensor([tokens])).logits[0]


def says(plain, tokenizer, prompt, **edit):
    said = []
    while len(said) < 5 and "\n" not in tokenizer.decode(said):
        said.append(int(logits_of(plain, prompt + said, **edit)[-1].argmax()))
    return tokenizer.decode(said)


def test_icl_score_counts_what_generation_gives(bridge, plain):
    model, task = wrapped(bridge, "one", "two")
    episodes = task.sample(48, split="test", seed=episodes_seed(0, 2))

    def accuracy(own):
        pairs = zip(tokens_of(bridge.tokenizer, task, own), answers_of(task, own), strict=True)
        return sum(says(plain, bridge.tokenizer, x) == y + "\n" for x, y in pairs) / len(own)

    expected = accuracy(episodes) - accuracy(episodes.without_context())
    found = fl.icl_score(model, task, n_episodes=48)
    assert expected > 0.4
    assert found.score == pytest.approx(expected)
    first = fl.icl_score(model, task, n_episodes=48, metric="first_token")
    assert abs(first.score) < 0.3
    assert "first tokens" in repr(first)
    assert "first tokens" not in repr(found)


@pytest.mark.parametrize("names", [("one", "long"), ("two", "capital")])
@pytest.mark.parametrize("is_observed", [False, True])
def test_grades_under_a_patch_equal_hugging_faces(bridge, plain, names, is_observed):
    (model, task), tokenizer = wrapped(bridge, *names), bridge.tokenizer
    drawn, site = task.counterfactuals(12, "relation", seed=0), fl.Site(LAYERS[0], "readout")
    # A hook of the user's turns the short path off.
    hooks = [("hook_embed", lambda value, hook: None)] * is_observed
    with bridge.hooks(hooks), borrowed(model):
        contrast = Contrast(model, WholeAnswers(task, Metric("iia")), drawn, [site])
        vectors, shortcut = contrast.source(site), contrast.base._shortcut
        assert is_observed or (shortcut.skips_context(site) and shortcut.continuation(site))
        found = Grades.of(contrast.base.patched(site, vectors)[:, 0])
    wanted, rivals = (answers_of(task, each) for each in (drawn.target, drawn.base))
    for row, prompt in enumerate(tokens_of(tokenizer, task, drawn.base)):

        def edit(stream, row=row, position=len(prompt) - 1):  # noqa: B008
            stream[position] = vectors[row, 0]

        def log_prob(tokens, prompt=prompt, edit=edit):
            log_probs = logits_of(plain, prompt + tokens, edit).log_softmax(-1)[len(prompt) - 1 :]
            return float(log_probs[range(len(tokens)), tokens].sum())

        own, rival = (encode(tokenizer, each[row] + "\n") for each in (wanted, rivals))
        parting = [n + 1 for n, (a, b) in enumerate(zip(own, rival, strict=False)) if a != b]
        of_rival = torch.tensor(log_prob(rival[: parting[0]])).exp() if parting else 0
        assert found.is_right[row] == (
            says(plain, tokenizer, prompt, edit=edit) == wanted[row] + "\n"
        )
        assert found.log_prob[row] == pytest.approx(log_prob(own[:-1]), abs=1e-3)
        assert found.log_prob_ended[row].exp() == pytest.approx(torch.e ** log_prob(own), abs=2e-3)
        assert found.rival_prob[row] == pytest.approx(float(of_rival), abs=2e-3)
    assert 0 < found.is_right.mean() < 1


def test_das_scores_what_generation_gives_under_its_swap(bridge, plain):
    (model, task), tokenizer = wrapped(bridge, "two", "capital"), bridge.tokenizer
    options = {"sites": LAST, "rank": 8, "steps": 30, "n_episodes": 96, "controls": ["ceiling"]}
    result = fl.das(model, task, "relation", **options)
    base, source, target = Pairing("relation").draw(Plan(task, "test", 2, 96, 0).parts().test)
    right = []
    sides = (tokens_of(tokenizer, task, each) for each in (base, source))
    for prompt, other, answer in zip(*sides, answers_of(task, target), strict=True):
        kept = []
        logits_of(plain, other, kept.append, layer=1)

        def edit(stream, last=len(prompt) - 1, vector=kept[0][-1]):  # noqa: B008
            stream[last] = result.subspace.interchange(stream[last], vector)

        right.append(says(plain, tokenizer, prompt, edit=edit, layer=1) == answer + "\n")
    assert result.raw == pytest.approx(sum(right) / len(right))
    assert result.ceiling > 0.8


def test_the_last_layer_decides_only_the_first_token(bridge):
    model, task = wrapped(bridge, "one", "two")
    options = {"sites": LAST, "n_episodes": 64}
    assert abs(fl.trace(model, task, "relation", **options).score) < 0.05
    assert fl.trace(model, task, "relation", metric="first_token", **options).score > 0.99
    assert abs(fl.write(model, task, "relation", **options).score) < 0.05
    swapped = fl.das(model, task, "relation", steps=5, controls=["ceiling"], **options)
    assert abs(swapped.score) < 0.05 < 0.8 < swapped.ceiling
    assert abs(swapped.subspace.score(model, task, n_episodes=32).score) < 0.05
    first = fl.das(
        model, task, "relation", steps=5, controls=False, metric="first_token", **options
    )
    assert first.raw_no_intervention > 0.9 > 0.7 > swapped.raw_no_intervention


@pytest.mark.parametrize("fit_to", ["task", "model"])
def test_das_is_fitted_to_later_tokens(bridge, fit_to):
    model, task = wrapped(bridge, "one", "two")
    options = {"rank": 1, "steps": 20, "n_episodes": 64, "controls": False, "fit_to": fit_to}
    labels = fl.Site("hook_embed", "y")
    assert fl.das(model, task, "relation", sites=labels, **options).score > 0.8


def test_several_queries_are_scored_as_each_alone(bridge):
    model, task = wrapped(bridge, "two", "capital")
    drawn, site = task.counterfactuals(8, "relation", n_query=2, seed=0), LAST

    def patched(pairs):
        with borrowed(model):
            contrast = Contrast(model, WholeAnswers(task, Metric("iia")), pairs, [site])
            return contrast.base.patched(site, contrast.target.vectors(site))

    def only(own, query):
        asked = (own.x_query[:, [query]], own.y_query[:, [query]])
        return fl.Episodes(own.x_context, own.y_context, *asked, own.latents)

    alone = [patched(type(drawn)(*(only(each, n) for each in drawn))) for n in range(2)]
    torch.testing.assert_close(patched(drawn), torch.cat(alone, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("names", [("one", "two"), ("one", "long"), ("long", "capital")])
def test_a_trace_takes_every_token_of_the_answers(bridge, names):
    """At the embedding that is the counterfactual itself, whatever the answers' lengths."""
    model, task = wrapped(bridge, *names)
    found = fl.trace(model, task, "relation", sites=["hook_embed", *LAYERS], n_episodes=48).to_map()
    assert found.loc["hook_embed", "y"] == pytest.approx(1, abs=1e-4)
    assert found.loc["hook_embed", "x"] == pytest.approx(0, abs=1e-4)
    assert 0.01 < found.loc["hook_embed", "last example"] < 0.999
    assert found.loc[LAYERS[1], "y"] == pytest.approx(0, abs=0.02)


def test_a_trace_inside_a_block_equals_plain_hooks(bridge):
    task = fl.make_task(
        "text_relations",
        relations={name: [(x, name + x) for x in LETTERS] for name in "12"},
        n_context=2,
        held_out=0,
    )
    model = fl.wrap(bridge, task, template=TEMPLATE, untrained=False)
    trace = partial(fl.trace, model, task, "relation", n_episodes=24, controls=False)
    for name, head in (("blocks.0.hook_mlp_out", None), ("blocks.0.attn.hook_z", 1)):
        by_role = trace(sites=fl.Site(name, "y", head=head)).score
        assert by_role == pytest.approx(
            trace(sites=fl.Site(name, (3, 4, 8, 9), head=head)).score, abs=1e-4
        )
        assert by_role != pytest.approx(
            trace(sites=fl.Site(name, (4, 9), head=head)).score, abs=1e-3
        )


def test_the_audit_sees_a_relation_that_only_later_tokens_show(bridge):
    model, task = wrapped(bridge, "one", "two")
    options = {"n_episodes": 128, "steps": 5, "maps": False, "progress": False}
    verdict = fl.audit(model, task, **options).verdicts["relation"]
    assert verdict.text.startswith("The model does the task")
    assert verdict.response[0] > 0.8
    assert verdict.mechanism != "ignored"


def test_first_token_is_refused_where_answers_are_not_text():
    task = fl.make_task("linear_regression")
    model = fl.make_model("gpt2", task, d_model=16, n_layers=1)
    for analysis in (fl.das, fl.trace, fl.write, fl.audit):
        with pytest.raises(ValueError, match="free answers"):
            analysis(model, task, "w", metric="first_token")


def opening(bridge, relations, n_context=4):
    task = fl.make_task("text_relations", relations=relations, n_context=n_context, held_out=0)
    model = fl.wrap(bridge, task, template=TEMPLATE, untrained=False)
    found = fl.audit(model, task, n_episodes=256, steps=1, maps=False, progress=False)
    return found.evaluation, found.verdicts["relation"]


def test_guessing_among_the_shown_answers_is_not_doing_the_task(bridge):
    """This model says "Y" after any example, whatever it is asked, and nothing of use before."""
    tokenizer, inputs = bridge.tokenizer, [x + y for x in LETTERS for y in LETTERS]
    (yes,), (end,), (cue,) = (encode(tokenizer, each) for each in "Y\n>")
    seen = []

    def note(module, arguments):
        seen[:] = [arguments[0]]

    def scripted(logits, hook):
        (tokens,) = seen
        has_examples = (tokens == end).cumsum(1) > 0
        said = torch.where((tokens == cue) & has_examples, yes, end)
        return 10 * torch.nn.functional.one_hot(said, logits.shape[-1]).float()

    halves = [(x, "YN"[n % 2]) for n, x in enumerate(inputs)]
    flipped = [(x, "NY"[n % 2]) for n, x in enumerate(inputs)]
    with (
        bridge.embed.register_forward_pre_hook(note),
        bridge.hooks([("unembed.hook_out", scripted)]),
    ):
        evaluation, verdict = opening(bridge, {"usual": halves, "flipped": flipped})
        assert evaluation.context_free == 0
        assert evaluation.score == pytest.approx(0.5, abs=0.1)
        assert evaluation.controls["guessing"] == pytest.approx(0.5, abs=0.1)
        assert not verdict.text.startswith("The model does the task")
        assert "guessing" in verdict.text
        assert verdict.mechanism in ("ignored", None)
        # Always to say the commoner answer is a guess too.
        _, verdict = opening(bridge, [(x, "YYYN"[n % 4]) for n, x in enumerate(inputs)])
        assert not verdict.text.startswith("The model does the task")
        # Where all answers are alike, there is nothing to do but to copy one.
        evaluation, verdict = opening(bridge, [(x, "Y") for x in inputs])
        assert "guessing" not in evaluation.controls
        assert verdict.text.startswith("The model does the task")


@pytest.mark.parametrize(
    "analysis",
    [
        partial(fl.icl_score, controls=False),
        partial(fl.trace, latent="relation", sites=fl.Site(LAYERS[0], "y"), controls=False),
        partial(fl.das, latent="relation", sites=LAST, steps=1, controls=False),
        partial(fl.write, latent="relation", sites=LAST, controls=False),
    ],
)
def test_more_episodes_of_few_inputs_do_not_narrow_an_interval(bridge, analysis):
    task = task_of("two", "capital").replace(held_out=0.5)
    model = fl.wrap(bridge, task, template=TEMPLATE, untrained=False)
    few, many = (analysis(model, task, n_episodes=n).interval for n in (128, 1024))
    assert many[1] - many[0] > 0.6 * (few[1] - few[0])  # episodes would give 0.35
