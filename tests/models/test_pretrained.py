"""Real language models through a TransformerBridge."""

import pandas as pd
import pytest
import torch
import transformers
from plain_language import answers_of, generated, gpt2_head_effects, prompts_of

import factorlens as fl
from factorlens.analysis.evaluate import episodes_seed

NAME = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SITE = "blocks.8.hook_resid_post"


def boot(name):
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(name, file)
    except OSError as error:
        pytest.skip(f"{name} is not cached, and the Hugging Face hub cannot be reached: {error}")
    return bridges.TransformerBridge.boot_transformers(name, device="cpu")


@pytest.fixture
def gpt2():
    return boot(NAME)


def relations(reference_dir, *names, **options):
    paths = [reference_dir / "relations" / f"{name}.json" for name in names]
    return fl.make_task("text_relations", relations=paths, **options)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "lists", "template", "n_episodes"),
    [
        (NAME, ["country-capital", "present-past"], " {x}: {y}\n", 16),
        long(NAME, ["country-capital", "capitalize", "next_item"], " {x}: {y}\n", 96),
        long(NAME, ["singular-plural", "english-french"], "{x}->{y}\n", 64),
        long(SMOL, ["country-capital", "english-french", "next_item"], " {x}: {y}\n", 96),
        long(SMOL, ["country-currency", "present-past"], "{x}->{y}\n", 64),
        long(SMOL + "-Instruct", ["country-capital", "singular-plural"], "chat", 32),
    ],
)
def test_the_accuracy_is_that_of_generate(reference_dir, name, lists, template, n_episodes):
    task, bridge = relations(reference_dir, *lists), boot(name)
    model, tokenizer = fl.wrap(bridge, task, template=template), bridge.tokenizer
    ours = fl.evaluate(model, task, n_episodes=n_episodes, context_lengths=[], controls=False)
    episodes = task.sample(n_episodes, split="test", seed=episodes_seed(0, 5))
    prompts = model.prompts(episodes)
    if template != "chat":
        start = tokenizer.bos_token * bridge.cfg.default_prepend_bos
        assert prompts == prompts_of(task, episodes, template, start)
    # SmolLM2 would load in bfloat16, where the bridge has float32.
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    pairs = zip(prompts, answers_of(task, episodes), strict=True)
    n_right = sum(generated(plain, tokenizer, x, 16) == y for x, y in pairs)
    print(name, lists, repr(template), f"{n_right} of {n_episodes}")
    assert ours.score == pytest.approx(n_right / n_episodes)
    assert 0 < n_right < n_episodes


@pytest.fixture
def reviews(reference_dir, tmp_path):
    """A CSV of the treebank's short sentences that are negative or positive."""
    sst = fl.make_task("sst", data=reference_dir / "trainDevTestTrees_PTB.zip", max_words=10)
    rows = [row for split in ("train", "validation", "test") for row in sst.reviews(split)]
    table = pd.DataFrame(rows, columns=["text", "label"]).query("label != 'neutral'")
    table.to_csv(tmp_path / "reviews.csv", index=False)
    return tmp_path / "reviews.csv"


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"mapping": "true"}, {"mapping": "flipped"}, {"labels": ["foo", "bar"]}], ids=str
)
def test_the_accuracy_on_labelled_texts_is_that_of_generate(reviews, options):
    task, bridge = fl.make_task("text_classification", data=reviews, **options), boot(SMOL)
    model, tokenizer, n_episodes = fl.wrap(bridge, task), bridge.tokenizer, 48
    ours = fl.evaluate(model, task, n_episodes=n_episodes, context_lengths=[], controls=False)
    episodes = task.sample(n_episodes, split="test", seed=episodes_seed(0, 8))
    start = tokenizer.bos_token * bridge.cfg.default_prepend_bos
    prompts = prompts_of(task, episodes, "Text: {x}\nLabel: {y}\n", start)
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    pairs = zip(prompts, answers_of(task, episodes), strict=True)
    n_right = sum(generated(plain, tokenizer, x, 4) == y for x, y in pairs)
    print(options, f"{n_right} of {n_episodes}")
    assert ours.score == pytest.approx(n_right / n_episodes)
    assert 0 < n_right < n_episodes


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("metric", [None, "first_token"])
@pytest.mark.parametrize("name", ["present-past", "capitalize"])
def test_gpt2_has_function_vectors(gpt2, reference_dir, name, metric):
    task = relations(reference_dir, "present-past", "capitalize")
    vector = fl.function_vector(fl.wrap(gpt2, task), task, name, metric=metric)
    print(vector, vector.head_effects[:10], sep="\n")
    assert vector.score >= (0.45 if metric else {"present-past": 0.35, "capitalize": 0.1}[name])
    assert max(vector.controls[each] for each in ("random_heads", "other_vector")) < 0.05
    table = vector.head_effects.iloc[[0, 1, 70, -1]]
    heads = list(zip(table["layer"], table["head"], strict=True))
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
    expected = gpt2_head_effects(plain, gpt2.tokenizer, task, vector, heads)
    errors = [
        abs(expected[head][0] - own) for head, own in zip(heads, table["effect"], strict=True)
    ]
    print(f"The effects differ by at most {max(errors):.1e}")
    assert max(errors) < 1e-4


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gpt2s_vector_for_smallest_gets_no_credit_for_smaller(gpt2):
    words = """small tall short long strong weak fast slow cold warm cool dark light bright deep
    cheap clean clear hard soft high low old young new rich poor quick quiet sharp
    smart smooth sweet thick tight tough wild calm bold broad dull fair firm fresh
    full grand great harsh kind lean loud mild near neat odd plain proud rough sick
    steep stiff strict swift vast blunt brief crisp damp faint fond meek moist plump
    shrewd sleek slick sour stern stout""".split()  # noqa: SIM905
    lists = {ending: [(word, word + ending) for word in words] for ending in ("er", "est")}
    task = fl.make_task("text_relations", relations=lists)
    model, options = fl.wrap(gpt2, task), {"sites": "blocks.5.hook_resid_post", "n_episodes": 64}
    first = fl.task_vector(model, task, "est", metric="first_token", **options)
    assert min(first.score, first.controls["other_vector"]) > 0.4
    whole = fl.task_vector(model, task, "est", **options)
    assert max(whole.score, whole.controls["other_vector"]) < 0.1 < whole.controls["ceiling"]


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gpt2_does_not_do_antonyms_or_synonyms(gpt2, reference_dir):
    task = relations(reference_dir, "antonym", "synonym")
    verdict = fl.audit(fl.wrap(gpt2, task), task, progress=False).verdicts["relation"]
    print(verdict)
    assert verdict.text.startswith("The model does not do the task")
    assert verdict.used is False


@pytest.mark.long
@pytest.mark.slow
def test_gpt2_infers_keeps_and_uses_the_relation(gpt2):
    task = fl.make_task("word_relation")
    model = fl.wrap(gpt2, task, template=" {x}: {y}\n")
    assert all(len(gpt2.tokenizer.tokenize(" " + label)) == 1 for label in task.labels)

    accuracy = fl.evaluate(model, task, n_episodes=256, context_lengths=[])
    assert accuracy.score >= 0.75

    inflections = task.replace(relations=["past", "ing"])
    options = {"zero_shot": True, "n_sources": 16, "n_episodes": 128, "controls": False}
    vector = fl.patch(model, inflections, sites=SITE, **options)
    assert vector.score >= 0.6 > 0.1 > vector.controls["no_intervention"]

    options = {"sites": SITE, "n_context": 2, "n_episodes": 64}
    intact = fl.probe(model, task, "relation", **options)
    ablated = fl.probe(model, task, "relation", ablate_attention=True, **options)
    assert intact.score > 0.8 > 0.6 > ablated.score
    assert "untrained" in intact.controls
    # One seed holds out only some 30 verbs.
    alone = {"sites": "blocks.0.hook_resid_post", "n_context": 0, "n_episodes": 256}
    items = [fl.in_weights_score(model, task, seed=seed, **alone) for seed in range(3)]
    assert sum(each.score - each.controls["constant"] for each in items) / 3 > 0.1

    options |= {"n_episodes": 128, "steps": 60, "batch_size": 8, "controls": False}
    assert fl.das(model, task, "relation", **options).score > 0.35

    verbs = [
        ("be", "was", "being"),
        ("photosynthesize", "glowed", "shining"),
        *(task.labels[n : n + 3] for n in (0, 3)),
    ]
    uneven = task.replace(verbs=verbs, n_context=2)
    model, episodes = fl.wrap(gpt2, uneven, template=" {x}: {y}\n"), uneven.sample(8, seed=0)
    assert len(model.locate(fl.Site(SITE), episodes).positions.unique()) > 1
    with torch.no_grad():
        singly = torch.cat([model(episodes[row]) for row in range(8)])
        torch.testing.assert_close(model(episodes), singly, atol=1e-3, rtol=0)
