import json
import warnings

import pandas as pd
import pytest
import torch

import factorlens as fl
from helpers import same_episodes, tiny, write_treebank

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


def test_numbers_are_labels_in_order_of_value_and_rows_without_one_are_dropped():
    frame = pd.DataFrame({"text": [f"w{n}" for n in range(31)], "label": [10, 2, -1] * 10 + [None]})
    with pytest.warns(UserWarning, match="w30"):
        task = make(frame)
    assert task.classes == task.labels == ("-1", "2", "10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "fine,Good\n", "'Good', 'good' may be one class"),
        (CSV + "fine,NA\n", "'NA' may be a class"),
        (CSV + "fine,godo\n", "no text with the label 'godo'"),
        (CSV + "fine, but long,good\n", "Line 42 .* has 3 fields"),
        (CSV + '"Fine,good\nso so,bad\na 5",bad\n', "Line 42 .* runs on"),
        ('label,text\nbad,a\ngood,b\ngood,"Fine\nbad,a 5"\n', "Line 4 .* runs on"),
        (CSV + '"Fine,good\n', "line 42 .* quote is left open"),
        ("early,good\n" + CSV, "Line 1 .* may be a title or a text"),
        (CSV.partition("\n")[2], "add a header"),
        ("text,label,Label\na,b,c\n", "exactly one"),
        ("text,label\na,1\nb,1.0\n", "may be one class"),
        ("text,label\na,-1\nb,-1\n", "1 distinct labels"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        make(written(tmp_path, "a.csv", text))


def test_no_text_is_in_two_splits_or_twice_in_an_episode():
    rows = [(f"{a} {b}", mood) for n in range(40) for mood in MOODS for a, b in [(mood, f"w{n}")]]
    copies = [(f" {text.upper().replace(' ', '  ')}", mood) for text, mood in rows]
    turned = [(" ".join(text.split()[::-1]) + "!", mood) for text, mood in rows]
    with pytest.warns(UserWarning, match="several labels: '(?i:bad +w0)'"):
        task = make(rows + copies + turned + [("Bad w0", "good")])
    assert len(task.pairs()) == 2 * len(rows) - 1
    seen = []
    for split in SPLITS:
        n = len(task.pairs(split))
        drawn = task.texts(task.sample(50, n_context=n - 1, n_query=3, split=split, seed=0))
        drawn = [[tuple(text.lower().split()) for text in row] for row in drawn]
        assert all(len(set(row[:n])) == n and set(row[n - 1 :]) == {row[-1]} for row in drawn)
        assert ("bad", "w0") not in drawn[0]
        seen.append({frozenset(word.strip("!") for word in words) for words in drawn[0]})
        with pytest.raises(ValueError, match="lower n_context"):
            task.sample(1, n_context=n, split=split)
    assert sum(map(len, seen)) == len(set().union(*seen)) == len(rows)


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
        assert len(set(row)) == 8


def test_our_own_model_refuses_a_task_with_another_vocabulary():
    task = make([(f"w{n}", MOODS[n % 2]) for n in range(40)])
    model = tiny("implicit", task)
    with warnings.catch_warnings(action="ignore"):
        fl.evaluate(model, task.replace(mapping="flipped"), n_episodes=8)
    with pytest.raises(ValueError, match="misread"):
        fl.evaluate(model, task.replace(split_seed=1), n_episodes=8)
