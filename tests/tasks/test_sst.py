import hashlib
import shutil
import zipfile
from collections import Counter

import pytest
import torch

import factorlens as fl
from factorlens_tasks.text.treebank import TREEBANK
from helpers import write_treebank

SPLITS = ("train", "validation", "test")


def small_sst(folder):
    return {"data": write_treebank(folder)}


@pytest.fixture
def trees(tmp_path):
    (tmp_path / "trees").mkdir()
    return write_treebank(tmp_path / "trees")


def test_the_real_treebank_loads_from_its_zip_and_from_its_folder(reference_dir, tmp_path):
    archive = reference_dir / TREEBANK.name
    assert TREEBANK.checksum == f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
    zipfile.ZipFile(archive).extractall(tmp_path)
    task, *others = (
        fl.make_task("sst", data=data, max_words=None)
        for data in (archive, tmp_path, tmp_path / "trees")
    )
    assert [len(task.reviews(split)) for split in SPLITS] == [8544, 1101, 2210]
    assert all(other.reviews(split) == task.reviews(split) for other in others for split in SPLITS)
    # Without the neutral reviews, these are the published sizes of the two-class task.
    polar = [sum(each != "neutral" for _, each in task.reviews(split)) for split in SPLITS]
    assert polar == [6920, 872, 1821]
    assert sum("\xa0" in text for text, _ in task.reviews("train")) == 3
    assert not any("-LRB-" in text or "\\" in text for text, _ in task.reviews("train"))

    short = task.replace(max_words=30)
    assert max(len(text.split(" ")) for text, _ in short.reviews("test")) == 30
    seen, new = (
        short.texts(short.sample(2000, split=split, seed=0)) for split in ("train", "test")
    )
    assert {text for row in seen for text in row}.isdisjoint(text for row in new for text in row)


def test_an_episode_is_five_bags_of_words_with_permuted_sentiments(trees):
    task = fl.make_task("sst", data=trees, fixed_fraction=0)
    episodes = task.sample(20, seed=0)
    sentiment = {"awful": 0, "dull": 0, "plain": 1, "nice": 2, "superb": 2}
    assert episodes.y.shape == (20, 5)
    for one, texts in zip(episodes, task.texts(episodes), strict=True):
        values = [sentiment[text.split()[0]] for text in texts]
        assert one.factors["sentiment"][0].tolist() == values
        assert torch.equal(one.y[0], one.latents["mapping"][0, values])
        for x, text in zip(one.x[0], texts, strict=True):
            assert {task.vocabulary[column] for column in x.nonzero()} == set(text.split())
    assert len(episodes.latents["mapping"].unique(dim=0)) > 3
    torch.testing.assert_close(episodes.x.norm(dim=-1), torch.ones(20, 5))


def test_the_vocabulary_is_the_commonest_training_words_and_shared_reviews_are_test_only(trees):
    first = (trees / "train.txt").read_text().splitlines()[0]
    (trees / "test.txt").write_text(f"{first}\n" + "(4 (4 unseen) (4 unseen))\n" * 99)
    task = fl.make_task("sst", data=trees, n_words=5)
    assert set(task.vocabulary) == {"awful", "dull", "plain", "nice", "superb"}
    drawn = Counter(text for row in task.texts(task.sample(200, seed=0)) for text in row)
    assert task.reviews("test")[0][0] not in drawn
    assert len(drawn) == 19


def test_the_bayes_answer_knows_the_mapping_once_two_sentiments_were_seen(trees):
    task = fl.make_task("sst", data=trees)
    episodes = task.sample(200, split="test", seed=0)
    seen = torch.tensor([len(set(row[:4])) for row in episodes.factors["sentiment"].tolist()])
    chance = task.reference(episodes).exp().gather(-1, episodes.y_query[..., None]).flatten()
    assert (chance[seen > 1] > 0.999).all()
    assert set(chance[seen == 1].round(decimals=3).tolist()) == {0.5, 1.0}


def test_one_entry_of_the_mapping_cannot_be_swapped(trees):
    with pytest.raises(ValueError, match="cannot be swapped alone"):
        fl.make_task("sst", data=trees).counterfactuals(4, "mapping[0]")


def test_a_fingerprint_refuses_other_reviews(trees):
    options = fl.make_task("sst", data=trees).options
    (trees / "dev.txt").write_text("(0 (0 awful) (2 $x$))\n")
    with pytest.raises(ValueError, match="differs from when the task was saved"):
        fl.make_task("sst", **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("(3 (2 cut) (4 short", "Line 2 of dev.txt"),
        ("(7 (2 no) (2 such))", "Line 2 of dev.txt"),
        ("(2 (2 two) (2 trees)) (2 (2 a) (2 line))", "Line 2 of dev.txt"),
        ("(2 (2 stray) w (2 word))", "Line 2 of dev.txt"),
        ("(2 (2 caf\udce9) (2 x))", "not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(trees, line, message):
    (trees / "dev.txt").write_bytes(f"(2 (2 a) (2 b))\n{line}\n".encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=message):
        fl.make_task("sst", data=trees)


def test_a_wrong_path_is_named(trees, tmp_path):
    with pytest.raises(FileNotFoundError, match="zip or its folder"):
        fl.make_task("sst", data=tmp_path / "absent")
    with pytest.raises(ValueError, match="not a whole zip"):
        fl.make_task("sst", data=trees / "dev.txt")
    shutil.copytree(trees, tmp_path / "copy")
    with pytest.raises(ValueError, match=r"more than one train\.txt"):
        fl.make_task("sst", data=tmp_path)
    (trees / "test.txt").unlink()
    with pytest.raises(ValueError, match=r"no test\.txt"):
        fl.make_task("sst", data=trees)
