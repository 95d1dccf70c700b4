import numpy as np
import pandas as pd
import pytest
import torch

import factorlens as fl

COLOURS, SIZES = ["red", "green", "blue"] * 20, [10, 9] * 30
TABLE = pd.DataFrame({"colour": COLOURS, "size": SIZES})
VECTORS = 50 + 10 * np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)


def own(items=VECTORS, table=TABLE, **options):
    return fl.make_task("hidden_factor", items=items, factor_table=table, n_context=5, **options)


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "items.npy", VECTORS)
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "items.npy", tmp_path / "table.csv"


def test_each_embedding_comes_with_its_own_row_of_the_table():
    task = own()
    assert task.factor_values == {"colour": ("blue", "green", "red"), "size": (9, 10)}
    episodes = task.sample(8, seed=0)
    rows = torch.cdist(episodes.x.flatten(0, 1), torch.from_numpy(VECTORS)).argmin(-1)
    assert np.array_equal(VECTORS[rows], episodes.x.flatten(0, 1))
    for name, values in task.factor_values.items():
        named = [values[code] for code in episodes.factors[name].flatten()]
        assert named == TABLE[name][rows.numpy()].tolist()
    assert (task.x.mean, task.x.std) == pytest.approx((50, 10), rel=0.1)


def test_copies_of_an_item_stay_in_one_split():
    task = own(np.concatenate([VECTORS, VECTORS]), pd.concat([TABLE, TABLE], ignore_index=True))
    train, test = (
        set(map(tuple, task.sample(500, split=split, seed=0).x.flatten(0, 1).tolist()))
        for split in ("train", "test")
    )
    assert (len(train), len(test), train & test) == (48, 12, set())


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", "\t") + "\t\n\n",
        lambda text: text.replace(",", " ; ").replace("10", "10.0", 3),
        lambda text: "sep=;\n" + text.replace(",", ";").replace("10", "10,0"),
        lambda text: "Items, by colour, and size\nDraft\n" + text.replace("\n", ",\n"),
        lambda text: TABLE.to_csv(),
        lambda text: TABLE.to_csv(sep="\t", index_label=False),
        lambda text: "Items\n" + TABLE.to_csv(sep="|"),
        lambda text: text.replace("\nblue", "\nColour,Size\nblue", 2),
    ],
)
def test_files_and_other_spellings_give_the_same_task(files, rewrite):
    files[1].write_text(rewrite(files[1].read_text()), encoding="utf-8", newline="")
    given = own(torch.from_numpy(VECTORS), {"colour": COLOURS, "size": torch.tensor(SIZES)})
    assert own(*files).options["fingerprint"] == given.options["fingerprint"]


@pytest.mark.parametrize("separator", ";\t")
def test_commas_inside_values_do_not_separate_them(files, separator):
    table = TABLE.assign(colour=["red, dark, matt", "red, pale, matt"] * 30)
    table.to_csv(files[1], sep=separator, index=False)
    assert own(*files).factor_values == {"colour": tuple(table["colour"][:2]), "size": (9, 10)}


def test_a_title_as_wide_as_the_header_is_refused_unless_a_saved_model_settles_it(files):
    files[1].write_text("Screen 3, normalised\n" + files[1].read_text())
    with pytest.raises(ValueError, match=r"line 1 or line 2 .* Remove any title"):
        own(*files)
    saved = own(*files, fingerprint=own().options["fingerprint"])
    assert saved.factor_values == own().factor_values


def test_literal_quotes_between_tabs_are_kept(files):
    TABLE.assign(colour=['"', "'", '5"'] * 20).to_csv(files[1], sep="\t", quoting=3, index=False)
    assert own(*files).factor_values["colour"] == ('"', "'", '5"')


@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("colours", [COLOURS, ["red"] * 60])
def test_an_unquoted_comma_is_refused_with_its_line(files, colours, count):
    text = TABLE.assign(colour=colours).to_csv(index=False)
    files[1].write_text(text.replace("red", "red, dark", count))
    with pytest.raises(ValueError, match=r"Line 2 .* 3 fields.* put quotes"):
        own(*files)


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("dark red", "dark\u00a0red"),
        ("dark red", " dark  red\u200b"),
        ("blue-green", "blue\u2011green"),
        ("robin's", "robin\u2019s"),
        ("A1", "\uff21\uff11"),
        ("caf\u00e9", "cafe\u0301"),
    ],
)
def test_values_that_look_alike_are_one(usual, other):
    task = own(table=TABLE.assign(colour=[usual, other, "x\u00b2", "x\u2082"] * 15))
    assert set(task.factor_values["colour"]) == {usual, "x\u00b2", "x\u2082"}


def test_values_that_the_first_release_counted_apart_are_restored_by_its_fingerprint():
    table = TABLE.assign(colour=["a b", "a\u00a0b", "c"] * 20)
    with pytest.warns(UserWarning, match="0.1.0 misread"):
        task = own(table=table, fingerprint="487b8b18d8f42429")  # as 0.1.0 gave it
    assert len(task.factor_values["colour"]) == 3


@pytest.mark.parametrize(
    ("items", "table", "message"),
    [
        (VECTORS[:59], TABLE, "59 embeddings, but factor_table has 60"),
        (VECTORS[:, 0], TABLE, r"shape \[n_items, d\]"),
        (np.where(VECTORS > 70, np.nan, VECTORS), TABLE, "NaN"),
        (VECTORS * 0, TABLE, "are equal"),
        (VECTORS, None, "need a factor_table"),
        (VECTORS, TABLE.sample(frac=1, random_state=0), "out of order"),
        (VECTORS, TABLE.assign(id=range(60)), "'id' has 60 values"),
        (VECTORS, TABLE.assign(size=[None, *SIZES[1:]]), "no value for item 0"),
        (VECTORS, TABLE.assign(colour=["Red", *COLOURS[1:]]), "only in case"),
        (VECTORS, TABLE.assign(colour=["red.", *COLOURS[1:]]), r"punctuation.*'red\.'"),
        (VECTORS, TABLE.assign(colour=["a b", "a_b", "c"] * 20), "punctuation.*'a_b'"),
        (VECTORS, TABLE.assign(colour=["r\u0435d", *COLOURS[1:]]), r"alphabet.*r\\u0435d"),
        (VECTORS, TABLE.assign(size=["#DIV/0!", *SIZES[1:]]), "apart from '#DIV/0!'"),
        (VECTORS, TABLE.assign(size=["1.1", "1.10", "2"] * 20), "writes one number as"),
        (VECTORS, TABLE.rename(columns={"size": "factor"}), "cannot be named 'factor'"),
    ],
)
def test_bad_input_is_named(items, table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        own(items, table)


def test_a_pickled_or_cut_file_is_refused(files):
    files[0].write_bytes(files[0].read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"not a whole \.npy"):
        own(*files)
    np.save(files[0], np.array([{}], dtype=object))
    with pytest.raises(ValueError, match=r"not a whole \.npy"):
        own(*files)
