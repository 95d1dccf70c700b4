import json
import math
import warnings

import pandas as pd
import pytest
import torch
from outsiders import language_model

import factorlens as fl
from helpers import same_episodes, scrambled, tiny, write_treebank

SPLITS = ("train", "validation", "test")
MOODS = ("bad", "good")
ROWS = [(f'{MOODS[n % 2]} film, a "{n}"', MOODS[n % 2]) for n in range(36)] + [
    ("One line, and\nanother; good, too", "good"),
    ("NA", "bad"),
    ("naïve café", "bad"),
]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
CSV = FRAME.to_csv(index=False, lineterminator="\n")
THREE = [(f"{kind} w{n}", kind) for kind in ("ant", "bee", "cat") for n in range(20)]


def small_text_classification(folder):
    return {"data": THREE}


def make(data=FRAME, **options):
    return fl.make_task("text_classification", data=data, **options)


def written(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", CSV),
        ("bom.csv", CSV.encode("utf-8-sig")),
        ("wide.csv", CSV.encode("utf-16")),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("semicolons.csv", FRAME.to_csv(index=False, sep=";")),
        ("bars.txt", FRAME.to_csv(index=False, sep="|")),
        ("tabs.tsv", FRAME.to_csv(index=False, sep="\t")),
        ("index.csv", FRAME.to_csv()),
        ("swapped.csv", FRAME[["label", "text"]][::-1].assign(id=7).to_csv(index=False)),
        ("case.csv", CSV.replace("text,label", " Text ,LABEL")),
        ("title.csv", "Reviews, spring 2024\n\n" + CSV + ",\n\n"),
        ("joined.csv", CSV + CSV),
        ("lines.jsonl", FRAME.to_json(orient="records", lines=True)),
        ("records.json", FRAME.to_json(orient="records")),
        ("columns.json", FRAME.to_json()),
        ("pairs.json", json.dumps(ROWS)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_task(tmp_path, name, text):
    task = make(written(tmp_path, name, text))
    assert sorted(task.pairs()) == sorted(ROWS)
    assert same_episodes(task.sample(8, seed=0), make().sample(8, seed=0))


def test_other_columns_are_named(tmp_path):
    frame = FRAME.set_axis(["Review", "Stars"], axis=1)
    path = written(tmp_path, "a.csv", frame.to_csv(index=False))
    for data in (frame, path):
        with pytest.raises(ValueError, match=r"'Review', 'Stars'.*text_column="):
            make(data)
        task = make(data, text_column="review", label_column="Stars")
        assert task.pairs() == make().pairs()
    with pytest.raises(ValueError, match="Pass data= again"):
        task.replace(label_column="other")


def test_numbers_are_labels_in_order_of_value_and_rows_without_one_are_dropped(tmp_path):
    frame = pd.DataFrame({"text": [f"w{n}" for n in range(31)], "label": [10, 2, -1] * 10 + [None]})
    with pytest.warns(UserWarning, match="w30"):
        task = make(written(tmp_path, "a.csv", frame.to_csv()))
    assert task.classes == task.labels == ("-1", "2", "10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "fine,Good\n", "'Good', 'good' may be one class"),
        (CSV + "fine,NA\n", "'NA' may be a class"),
        (CSV + "fine,godo\n", "too few texts with the label 'godo'"),
        (CSV + "fine, but long,good\n", "Line 42 .* has 3 fields"),
        (CSV + '"Fine,good\nso so,bad\na 5",bad\n', "Line 42 .* runs on"),
        ('label,text\nbad,a\ngood,b\ngood,"Fine\nbad,a 5"\n', "Line 4 .* runs on"),
        (CSV + '"Fine,good\n', "line 42 .* quote is left open"),
        ("early,good\n" + CSV, "Line 1 .* may be a title or a text"),
        (CSV.partition("\n")[2], "add a header"),
        ("text,label,Label\na,b,c\n", "exactly one"),
        ("text,label\na,1\nb,01\n", "may be one class"),
        ("text,label\na,-1\nb,-1\n", "1 distinct labels"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        make(written(tmp_path, "a.csv", text))


def test_no_text_is_in_two_splits_and_no_query_among_its_examples():
    rows = [(f"{a} {b}", mood) for n in range(40) for mood in MOODS for a, b in [(mood, f"w{n}")]]
    copies = [(f" {text.upper().replace(' ', '  ')}", mood) for text, mood in rows]
    turned = [(" ".join(text.split()[::-1]) + "!", mood) for text, mood in rows]
    with pytest.warns(UserWarning, match="several labels: '(?i:bad +w0)'"):
        task = make(rows + copies + turned + [("Bad w0", "good")])
    assert len(task.pairs()) == 2 * len(rows) - 1
    seen = []
    for split in SPLITS:
        for n, n_query in ((3, 1), (150, 40)):
            drawn = task.texts(task.sample(50, n_context=n, n_query=n_query, split=split, seed=0))
            drawn = [[tuple(text.lower().split()) for text in row] for row in drawn]
            assert all(set(row[:n]).isdisjoint(row[n:]) for row in drawn)
            assert n > 3 or all(len(set(row)) == 4 for row in drawn)
        assert all(("bad", "w0") not in row for row in drawn)
        seen.append({frozenset(w.strip("!") for w in words) for row in drawn for words in row})
    assert sum(map(len, seen)) == len(set().union(*seen)) == len(rows)


def test_in_a_small_split_the_examples_say_nothing_of_the_querys_class():
    task = make(n_context=5)
    assert len(task.pairs("test")) == 7
    episodes = task.sample(20000, split="test", seed=0)
    classes = episodes.factors["class"].float()
    assert torch.corrcoef(torch.stack([classes[:, :-1].sum(1), classes[:, -1]]))[0, 1].abs() < 0.03
    for place in (0, 4, 5):
        counts = episodes.extras["items"][:, place].unique(return_counts=True)[1]
        assert counts.tolist() == pytest.approx([20000 / 7] * 7, rel=0.07)


@pytest.mark.parametrize(("mapping", "wanted"), [("true", [0, 1, 2]), ("flipped", [1, 2, 0])])
def test_true_and_flipped_labels(mapping, wanted):
    task = make(THREE, mapping=mapping, labels={"ant": "x", "bee": "y", "cat": "z"})
    for split in SPLITS:
        episodes = task.sample(20, split=split, seed=0)
        kinds = [["abc".index(text[0]) for text in row] for row in task.texts(episodes)]
        assert episodes.y.tolist() == [[wanted[kind] for kind in row] for row in kinds]
        assert task.score(task.reference(episodes), episodes).all()
        assert (task.posterior(episodes)["mapping"].argmax(-1) == torch.tensor(wanted)).all()
    assert task.labels == ("x", "y", "z")
    with pytest.raises(ValueError, match="mapping='random'"):
        task.counterfactuals(4, "mapping")


def test_random_labels_are_at_chance_without_the_examples():
    task = make(THREE)
    episodes = task.sample(3000, split="test", seed=0)
    counts = episodes.latents["mapping"].unique(dim=0, return_counts=True)[1]
    assert counts.tolist() == pytest.approx([500] * 6, abs=70)
    assert task.score(task.context_free(episodes), episodes).mean() == pytest.approx(
        1 / 3, abs=0.03
    )
    assert task.score(task.reference(episodes), episodes).mean() > 0.99


@pytest.mark.parametrize(
    "labels", [["good", "bad"], ["foo"], ["foo", "foo"], "ab", {"bad": "foo", "fine": "bar"}]
)
def test_label_words_that_may_be_a_mistake_are_refused(labels):
    with pytest.raises(ValueError, match="'bad', 'good'"):
        make(labels=labels)


def test_texts_without_a_known_word_are_still_told_apart():
    task = make([(f"w{n}", MOODS[n % 2]) for n in range(2000)])
    episodes = task.sample(100, split="test", seed=0)
    x, texts = episodes.x.flatten(0, 1), sum(task.texts(episodes), [])  # noqa: RUF017
    assert x.abs().max() < 1e-7
    assert len(x.bfloat16().float().unique(dim=0)) == len(set(texts))
    assert episodes.factors["class"].flatten().tolist() == [int(t[1:]) % 2 for t in texts]


def test_the_treebank_is_data_with_its_own_splits(tmp_path):
    task = make(write_treebank(tmp_path))
    sst = fl.make_task("sst", data=tmp_path)
    assert all(set(task.pairs(split)) == set(sst.reviews(split)) for split in SPLITS)
    for row in sst.texts(sst.sample(200, n_query=4, seed=0)):  # though each is there three times
        assert set(row[:4]).isdisjoint(row[4:])


def test_our_own_model_refuses_a_task_with_another_vocabulary():
    task = make([(f"w{n}", MOODS[n % 2]) for n in range(40)])
    model = tiny("implicit", task)
    with warnings.catch_warnings(action="ignore"):
        fl.evaluate(model, task.replace(mapping="flipped"), n_episodes=8)
    with pytest.raises(ValueError, match="misread"):
        fl.evaluate(model, task.replace(split_seed=1), n_episodes=8)


SITE = "blocks.0.hook_resid_post"
FEW = {"n_episodes": 48, "sites": SITE}
ANALYSES = {
    "evaluate": lambda m, t: fl.evaluate(m, t, n_episodes=16, flip_labels=0.5),
    "icl_score": lambda m, t: fl.icl_score(m, t, n_episodes=16),
    "in_weights_score": lambda m, t: fl.in_weights_score(m, t, n_episodes=256, sites=SITE),
    "probe": lambda m, t: fl.probe(m, t, "mapping", n_episodes=128, sites=SITE),
    "probe of the class": lambda m, t: fl.probe(m, t, "class", n_episodes=128, sites=SITE),
    "das": lambda m, t: fl.das(m, t, "mapping", rank=1, steps=1, **FEW),
    "trace": lambda m, t: fl.trace(m, t, "mapping", **FEW),
    "write": lambda m, t: fl.write(m, t, "mapping", **FEW),
    "patch": lambda m, t: fl.patch(m, t, **FEW),
    "steer": lambda m, t: fl.steer(m, t, "mapping", [1, 0], **FEW),
    "erase": lambda m, t: fl.erase(m, t, "mapping", n_episodes=128, sites=SITE),
    "task_vector": lambda m, t: fl.task_vector(m, t, [1, 0], **FEW),
    "function_vector": lambda m, t: fl.function_vector(m, t, [1, 0], n_episodes=16, sites=SITE),
    "attribute": lambda m, t: fl.attribute(m, t, ANALYSES["das"](m, t).subspace, n_episodes=16),
    "compare": lambda m, t: fl.compare(m, t, n_episodes=32, context_lengths=[]),
    "audit": lambda m, t: fl.audit(m, t, n_episodes=128, steps=2, progress=False).evaluation,
}


@pytest.fixture(scope="module", params=["ours", "language model"])
def subject(request, tmp_path_factory):
    task = make([(f"{'xy'[n % 2]} {n}", MOODS[n % 2]) for n in range(400)], n_context=3)
    if request.param == "ours":
        return scrambled(tiny("gpt2", task)), task
    return fl.wrap(language_model("llama", tmp_path_factory.mktemp("model")), task), task


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_takes_it(subject, name):
    has_figures = ANALYSES[name](*subject).to_frame().select_dtypes(float).notna().any(axis=None)
    assert has_figures or name == "write"  # whose effect is a share of a response that these lack


@pytest.mark.slow
def test_our_own_model_learns_to_follow_the_examples_on_new_texts():
    task = make([(f"{'xy'[n % 2]} {n}", MOODS[n % 2]) for n in range(400)], n_context=4, n_words=2)
    model = tiny("implicit", task)
    fl.train(model, task, steps=500, lr=1e-2, progress=False)
    for mapping in ("random", "flipped"):
        assert fl.evaluate(model, task.replace(mapping=mapping), context_lengths=[]).score > 0.9
    assert math.isfinite(fl.write(model, task, "mapping", n_episodes=64).score)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_vector_is_from_the_episodes_of_one_mapping():
    task = make(THREE, n_context=3)
    found = fl.function_vector(scrambled(tiny("gpt2", task)), task, [2, 0, 1], n_episodes=16)
    kinds = [["abc".index(text[0]) for text in row] for row in task.texts(found.examples)]
    assert found.examples.y.tolist() == [[[2, 0, 1][kind] for kind in row] for row in kinds]
