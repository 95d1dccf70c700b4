"""Whole answers, task vectors and function vectors, on a tiny model that half knows two lists.

They share a file so that few of pytest-xdist's workers train it.
"""

from functools import partial

import pytest
import torch
import transformers
from outsiders import BOS, make_tokenizer, needs_bridge, seeded, state_of
from plain_language import answers_of, encode, generated, gpt2_head_effects, prompts_of

import factorlens as fl
from factorlens.analysis.evaluate import episodes_seed
from factorlens.core import progress
from factorlens.models.wrapped import language
from factorlens.models.wrapped.grading import grade
from factorlens.models.wrapped.shortcut import WrappedShortcut
from factorlens.models.wrapped.spelling import Spelling
from factorlens.models.wrapped.template import Template
from factorlens.training.digests import Contents

LETTERS = "abcdefghijkl"
# Whole answers are harder than first tokens: they have accents and spaces, and share beginnings.
LISTS = {
    "upper": [(x, x.upper() + ("é", " z", "", "xy")[n % 4]) for n, x in enumerate(LETTERS)],
    "digit": [(x, f"{n % 5}{n // 5}") for n, x in enumerate(LETTERS)],
}
TASK = fl.make_task("text_relations", relations=LISTS, n_context=3, held_out=0)
TEMPLATE = "{x}>{y}\n"
LAYERS = [f"blocks.{layer}.hook_resid_post" for layer in range(2)]
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    needs_bridge()
    tokenizer, folder = make_tokenizer(), tmp_path_factory.mktemp("learner")
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.1}
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes, **no_dropout
    )
    model = seeded(transformers.GPT2LMHeadModel, config)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.95))
    for step in range(130):
        texts = prompts_of(TASK, TASK.sample(24, n_context=7, seed=step), TEMPLATE, BOS)
        tokens = torch.tensor([encode(tokenizer, text)[:28] for text in texts])
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    tokenizer.chat_template = CHAT
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


@pytest.fixture(scope="module")
def bridge(folder):
    return needs_bridge().boot_transformers(folder, device="cpu").eval()


@pytest.fixture
def model(bridge):
    return fl.wrap(bridge, TASK, template=TEMPLATE)


def evaluated(model, n_context, metric=None, task=TASK, n=48, **options):
    options |= {"n_episodes": n, "context_lengths": [], "n_context": n_context}
    episodes = task.sample(n, n_context=n_context, split="test", seed=episodes_seed(0, n_context))
    return fl.evaluate(model, task, metric=metric, **options), episodes


def accuracy_by_generate(plain, tokenizer, episodes, task=TASK):
    pairs = zip(prompts_of(task, episodes, TEMPLATE, BOS), answers_of(task, episodes), strict=True)
    return sum(generated(plain, tokenizer, x, 8) == y for x, y in pairs) / len(episodes)


def test_every_metric_equals_hugging_faces(model, plain, bridge):
    tokenizer = bridge.tokenizer
    whole, episodes = evaluated(model, 1)
    assert whole.score == pytest.approx(accuracy_by_generate(plain, tokenizer, episodes))
    bare = episodes.without_context()
    assert whole.context_free == pytest.approx(accuracy_by_generate(plain, tokenizer, bare))
    assert 0.1 < whole.context_free < 0.7 < whole.score

    found = {"first_token": [], "among_labels": [], "log_prob": []}
    firsts = torch.tensor([encode(tokenizer, label)[0] for label in TASK.labels])
    for x, y in zip(prompts_of(TASK, bare, TEMPLATE, BOS), answers_of(TASK, bare), strict=True):
        prompt, answer = encode(tokenizer, x), encode(tokenizer, y)
        with torch.no_grad():
            log_probs = plain(torch.tensor([prompt + answer])).logits[0].log_softmax(-1)
        own = log_probs[len(prompt) - 1 :]
        found["first_token"].append(own[0].argmax() == answer[0])
        found["among_labels"].append(firsts[own[0, firsts].argmax()] == answer[0])
        found["log_prob"].append(own[range(len(answer)), answer].sum())
    for metric, values in found.items():
        expected = torch.stack(values).float().mean().item()
        assert evaluated(model, 1, metric)[0].context_free == pytest.approx(expected, abs=1e-5)
    assert evaluated(model, 3, n_query=2)[0].score > 0.7


def test_an_answer_that_only_starts_right_is_wrong(bridge, plain):
    relations = {
        "longer": [(x, y + "q") for x, y in LISTS["digit"]],
        "shorter": [(x, y[0]) for x, y in LISTS["digit"]],
    }
    task = TASK.replace(relations=relations)
    model = fl.wrap(bridge, task, template=TEMPLATE, prefix="a>00\n")
    assert evaluated(model, 0, "first_token", task)[0].score > 0.8
    assert evaluated(model, 0, task=task)[0].score == 0


@pytest.mark.parametrize(
    ("template", "said", "is_right"),
    [
        (" {x}: {y}\n", " went é\n", True),
        (" {x}: {y}\n", "  went é  \nmore", True),
        (" {x}: {y}\n", f" went é{BOS}", True),
        (" {x}: {y}\n", " went é.\n", False),
        (" {x}: {y}\n", " went è\n", False),
        (" {x}: {y}\n", " went\n", False),
        (" {x}: {y}\n", "\nwent é\n", False),
        (" {x}: {y}\n", " " * 40, False),
        ("{x}->{y}, ", "went é, go", True),
        ("{x}->{y}, ", "went és, go", False),
        ("Q: {x} A: {y} ", " went é Q: be", True),
        ("Q: {x} A: {y} ", " went é Quite", False),
        (" {x} {y}", " went é be", True),
    ],
)
def test_an_answer_counts_however_it_is_cut_into_tokens(template, said, is_right):
    tokenizer = make_tokenizer()
    spelling = Spelling(Template.of(template, "", tokenizer), ["went é"], tokenizer, "go")
    by_letter = [
        t
        for part in said.replace(BOS, "\0")
        for t in encode(tokenizer, BOS if part == "\0" else part)
    ]
    for script in (encode(tokenizer, said), by_letter):

        def run(rows, drafts, script=script):
            (draft,) = drafts
            # After a token that it did not choose, this model says anything.
            chosen = [
                (script + [1] * 9)[n] if draft[:n] == script[:n] else 2
                for n in range(len(draft) + 1)
            ]
            return torch.tensor([chosen])

        assert grade(spelling, [0], run, lambda lengths: [torch.tensor([0])]).item() == is_right


@pytest.mark.parametrize(
    "template", [TEMPLATE, "{x}->{y}\n", "Q: {x} {{?}}\nA: {y}\n\n", " {x} {y}"]
)
@pytest.mark.filterwarnings("ignore:.*only a space")
def test_the_prompt_is_the_prefix_and_the_examples(bridge, template):
    words = [(x, y) for x, y in zip(LETTERS, ["went", "was", "knew", "asked"] * 3, strict=True)]
    task = TASK.replace(relations=words)
    model, episodes = fl.wrap(bridge, task, template=template, prefix="Do {it}.\n"), task.sample(3)
    assert model.prompts(episodes) == prompts_of(task, episodes, template, BOS + "Do {it}.\n")


def test_grading_does_not_change_what_a_run_knows_the_model_by(bridge, tmp_path):
    model, episodes = fl.wrap(bridge, TASK, template=TEMPLATE), TASK.sample(3, seed=0)
    before = Contents(tmp_path, [bridge]).digest(model)
    model.prepare(episodes).graded(episodes.y_query, episodes.y_query).answers(torch.arange(3))
    assert Contents(tmp_path, [bridge]).digest(model) == before


def test_a_chat_is_written_by_the_tokenizers_own_template(bridge, monkeypatch):
    episodes = TASK.sample(1, seed=0)
    (inputs,), answers = TASK.texts(episodes), [TASK.labels[y] for y in episodes.y[0]]
    turns = [{"role": "system", "content": "Guess."}]
    for x, y in zip(inputs, answers, strict=True):
        turns += [{"role": "user", "content": x}, {"role": "assistant", "content": y}]
    expected = bridge.tokenizer.apply_chat_template(
        turns[:-1], tokenize=False, add_generation_prompt=True
    )
    assert fl.wrap(bridge, TASK, template="chat", prefix="Guess.").prompts(episodes) == [expected]
    monkeypatch.setattr(
        bridge.tokenizer, "chat_template", CHAT.replace("<{{", "{{ loop.index }}<{{")
    )
    with pytest.raises(ValueError, match="every turn alike"):
        fl.wrap(bridge, TASK, template="chat")
    monkeypatch.setattr(bridge.tokenizer, "chat_template", None)
    with pytest.raises(ValueError, match="has none"):
        fl.wrap(bridge, TASK, template="chat")


def test_a_space_that_is_always_its_own_token_ends_the_prompt(bridge):
    digits = TASK.replace(relations=LISTS["digit"])
    assert fl.wrap(bridge, digits).prompts(digits.sample(1))[0].endswith(": ")
    with pytest.warns(UserWarning, match="only a space"):
        fl.wrap(bridge, TASK.replace(relations=[*LISTS["digit"], ("m", "went")]))


@pytest.mark.parametrize("metric", ["accuracy", "log_prob", "first_token"])
def test_a_sweep_in_parts_with_kept_keys_equals_whole_passes(model, bridge, metric, monkeypatch):
    sweep = partial(fl.patch, model, TASK, n_episodes=48, metric=metric, controls=["null"])
    with bridge.hooks([("hook_embed", lambda value, hook: None)]):
        whole = sweep().to_frame()
    recorded, before, start = [], state_of(bridge), WrappedShortcut.__init__

    def note(self, batch, *others):
        recorded.append(len(batch.episodes))
        start(self, batch, *others)

    monkeypatch.setattr(WrappedShortcut, "__init__", note)
    monkeypatch.setattr(language, "_TOKENS_PER_PASS", 180)
    short = sweep().to_frame()
    assert 3 < max(recorded) < 16
    for column in ("score", "low", "validation"):
        assert list(short[column].fillna(0)) == pytest.approx(
            list(whole[column].fillna(0)), abs=1e-4
        )
    assert whole["score"].nunique() > 1
    assert state_of(bridge) == before


@pytest.mark.parametrize("metric", [None, "first_token"])
def test_a_function_vector_equals_plain_hooks(bridge, plain, tmp_path, metric):
    model = fl.wrap(bridge, TASK, template=TEMPLATE)
    vector = fl.function_vector(
        model, TASK, "digit", n_context=3, n_episodes=16, n_heads=3, sites=LAYERS[0], metric=metric
    )
    assert vector.metric == (metric or "accuracy")
    table = vector.head_effects
    heads = list(zip(table["layer"], table["head"], strict=True))
    expected = gpt2_head_effects(plain, bridge.tokenizer, TASK, vector, heads, TEMPLATE)
    assert list(table["effect"]) == pytest.approx([expected[h][0] for h in heads], abs=1e-5)
    assert table["effect"].is_monotonic_decreasing
    assert table["effect"].abs().max() > 1e-3
    assert [(each.layer, each.head) for each in vector.heads] == heads[:3]
    torch.testing.assert_close(
        vector.vector, sum(expected[h][1] for h in heads[:3]), atol=1e-4, rtol=0
    )
    assert not torch.equal(
        vector.shuffled.y_context,
        TASK.g(vector.shuffled.x_context, {"relation": torch.ones(8).long()}),
    )
    assert set(vector.controls) == {"ceiling", "random_heads", "other_vector", "no_intervention"}

    vector.save(tmp_path)
    loaded = fl.load(tmp_path)
    assert (repr(loaded), loaded.heads) == (repr(vector), vector.heads)
    assert loaded.head_effects.equals(table)
    assert len(loaded.plot().patches) == 3
    tokens, block = torch.tensor([encode(bridge.tokenizer, BOS + "c>")]), plain.transformer.h[1]

    def add(module, inputs, output):
        (output[0] if isinstance(output, tuple) else output)[0, -1] += 2 * vector.vector

    with torch.no_grad(), block.register_forward_hook(add):
        wanted = plain(tokens).logits
        for wrapped in (model, None):
            hook = loaded.hook(wrapped, site=LAYERS[1], scale=2)
            torch.testing.assert_close(
                bridge.run_with_hooks(tokens, fwd_hooks=[hook]), wanted, atol=1e-4, rtol=0
            )
    with pytest.raises(ValueError, match="other weights"):
        loaded.hook(model.untrained(0))
    with pytest.raises(ValueError, match="has 8"):
        model.run_with_hooks(TASK.sample(2), fwd_hooks=[loaded.hook(model, site=vector.heads[0])])


@pytest.mark.parametrize("relation", LISTS)
def test_a_task_vector_and_zero_shot_steering_set_the_relation(model, relation, tmp_path):
    options = {"sites": LAYERS, "n_episodes": 64, "metric": "first_token"}
    steered = fl.steer(model, TASK, "relation", relation, n_context=0, **options)
    options["n_context"] = 3
    vector = fl.task_vector(model, TASK, relation, mode="add", **options)
    assert vector.score > 0.7 > vector.controls["no_intervention"] > vector.controls["other_vector"]
    # Patching overwrites the query too, which this model has already moved to the last token.
    assert fl.task_vector(model, TASK, relation, **options).score < 0.5
    vector.save(tmp_path)
    assert torch.equal(fl.load(tmp_path).vector, vector.vector)
    assert steered.target == f"relation = {relation} with no context"
    assert steered.score > 0.7 > steered.controls["null"]
    fresh = model.untrained(0)
    assert fl.task_vector(fresh, TASK, relation, **options).score < 0.2


def test_a_joints_hook_acts_on_free_text(model, bridge):
    options = {"sites": fl.Joint(LAYERS), "n_episodes": 40, "controls": False}
    episode = TASK.sample(1, n_context=0, seed=0)
    tokens, firsts = model.to_tokens(episode), [encode(bridge.tokenizer, y)[0] for y in TASK.labels]
    vector = fl.task_vector(model, TASK, "digit", n_context=3, **options)
    steered = fl.steer(model, TASK, "relation", "digit", **options)
    for hook in (vector.hook(model), steered.hook(model)):
        expected = model.run_with_hooks(episode, fwd_hooks=[hook])[0, 0, :-1]
        assert not torch.allclose(expected, model(episode)[0, 0, :-1], atol=0.1)
        found = bridge.run_with_hooks(tokens, fwd_hooks=[hook])[0, -1].log_softmax(-1)
        assert torch.allclose(found[firsts], expected, atol=1e-4)
    with pytest.raises(ValueError, match="other names"):
        bridge.run_with_hooks(tokens, fwd_hooks=[vector.hook()])


@pytest.mark.parametrize(("n_pairs", "n_context"), [(12, 10), (8, 3)])
def test_vectors_take_ten_examples_where_the_lists_have_them(bridge, n_pairs, n_context):
    task = TASK.replace(relations={name: pairs[:n_pairs] for name, pairs in LISTS.items()})
    model = fl.wrap(bridge, task, template=TEMPLATE)
    vector = fl.function_vector(model, task, "digit", n_episodes=10, controls=False)
    assert vector.examples.n_context == n_context


def test_vectors_of_our_own_models_keep_the_tasks_length():
    own = fl.make_model("gpt2", TASK, d_model=16, n_layers=1)
    vector = fl.function_vector(own, TASK, "digit", n_episodes=10, controls=False)
    assert vector.examples.n_context == 3


@pytest.mark.parametrize(
    "analysis",
    [
        fl.evaluate,
        fl.patch,
        fl.icl_score,
        fl.compare,
        fl.audit,
        partial(fl.function_vector, value="digit"),
        partial(fl.task_vector, value="digit"),
        lambda model, task: fl.probe(model, task, "relation"),
        lambda model, task: fl.das(model, task, "relation"),
        lambda model, task: fl.trace(model, task, "relation"),
        lambda model, task: fl.write(model, task, "relation"),
        lambda model, task: fl.erase(model, task, "relation"),
        lambda model, task: fl.steer(model, task, "relation", "digit"),
    ],
)
def test_lists_that_the_model_was_not_wrapped_for_are_refused(model, analysis):
    as_many = {name: [(x.replace("l", "m"), y) for x, y in own] for name, own in LISTS.items()}
    with pytest.raises(ValueError, match=r"Call fl\.wrap again"):
        analysis(model, TASK.replace(relations=as_many))


def test_only_a_task_with_the_same_texts_stands_in_for_the_wrapped_one(model):
    assert evaluated(model, 1, task=TASK.replace(n_context=2))[0].score > 0.7
    with pytest.raises(ValueError, match=r"Call fl\.wrap again"):
        evaluated(model, 1, task=TASK.replace(relations={"digit": LISTS["digit"]}))


def test_the_audit_says_why_there_is_no_mechanism_and_when_the_task_is_failed(bridge):
    def audit(relations, **options):
        task = TASK.replace(relations=relations)
        model = fl.wrap(bridge, task, template=TEMPLATE, untrained=False)
        return fl.audit(
            model, task, n_episodes=64, steps=2, maps=False, progress=False, **options
        ).verdicts["relation"]

    alone = audit(LISTS["digit"])
    assert (alone.mechanism, alone.used) == (None, None)
    assert "accuracy" in alone.text
    assert "only one relation" in alone.sentence
    with pytest.warns(UserWarning, match="gives the relation away"):
        apart = audit({"upper": LISTS["upper"][:6], "digit": LISTS["digit"][6:]})
    assert apart.mechanism is None
    assert "share no input" in apart.text
    assert "gives the relation away" in apart.text
    longer = {"digit": LISTS["digit"], "more": [(x, y + "q") for x, y in LISTS["digit"]]}
    alike = audit(longer, metric="first_token")
    assert alike.mechanism is None
    assert "first token" in alike.sentence
    # It never says the longer answers, so only the changes towards the shorter can gain.
    assert 0 < audit(longer).response[0] < 0.6
    many = [x + y for x in LETTERS for y in LETTERS]
    unknown = audit({name: [(x, name + x) for x in many] for name in "pq"})
    assert unknown.mechanism == "ignored"
    assert unknown.text.startswith("The model does not do the task")


def test_compare_needs_answers_that_start_differently(bridge, model):
    with pytest.raises(ValueError, match="start with the same token"):
        fl.compare(model, TASK, n_episodes=32, context_lengths=[])
    task = TASK.replace(relations=LISTS["upper"])
    found = fl.compare(
        fl.wrap(bridge, task, template=TEMPLATE), task, n_episodes=32, context_lengths=[]
    )
    assert found.nearest in found.distances


def test_long_work_shows_the_time_left(model, monkeypatch, capsys):
    evaluated(model, 3)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    evaluated(model, 3)
    assert "0/48 [00:00<" in capsys.readouterr().err
    alone = TASK.replace(relations=LISTS["digit"])
    fl.audit(fl.wrap(model.model, alone, template=TEMPLATE), alone, n_episodes=40, progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("analysis", [fl.task_vector, fl.function_vector])
def test_a_vector_gets_no_credit_for_an_answer_that_starts_alike(bridge, analysis):
    longer = [(x, y + "q") for x, y in LISTS["digit"]]
    task = TASK.replace(relations={"digit": LISTS["digit"], "longer": longer})
    model = fl.wrap(bridge, task, template=TEMPLATE, prefix="a>00\n")
    options = {"sites": LAYERS[0], "mode": "add", "n_context": 3, "n_episodes": 16}
    assert analysis(model, task, "longer", metric="first_token", **options).score > 0.7
    whole = analysis(model, task, "longer", **options)
    assert whole.score == max(whole.controls.values()) == 0
    assert analysis(model, task, "digit", **options).score > 0.5


def test_more_episodes_of_few_inputs_hardly_narrow_a_heads_interval(model):
    def widths(n_episodes):
        options = {"sites": LAYERS[0], "n_heads": 1, "n_context": 3, "controls": False}
        table = fl.function_vector(
            model, TASK, "digit", n_episodes=n_episodes, **options
        ).head_effects
        return (table["high"] - table["low"]).sum()

    assert widths(2048) > 0.6 * widths(128)  # resampled episodes would give a quarter
