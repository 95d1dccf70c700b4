import gzip
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from factorlens_tasks.text import pair_lists
from factorlens_tasks.text.pair_lists import read_pairs

pytestmark = pytest.mark.filterwarnings("error")

PAIRS = [("été", "summer"), ("NA", "null"), ("007", "true"), ("a b", "c, d"), ("Straße", "street")]
RECORDS = [{"output": y, "input": x} for x, y in PAIRS]


def table(header="input,output", row='{x},"{y}"', end="\n"):
    rows = [row.format(x=x, y=y, n=n) for n, (x, y) in enumerate(PAIRS)]
    return end.join([header, *rows]) + end


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_pairs("words", tmp_path / name)


FILES = {
    "clean.csv": table(),
    "tabs.TSV": table("Input\tOUTPUT", "{x}\t{y}"),
    "excel.csv": table("input;answer;;", "{x};{y};;", "\r\n").encode("cp1252"),
    "bom.csv": table().encode("utf-8-sig"),
    "unicode.txt": table("input\toutput", "{x}\t{y}", "\r\n").encode("utf-16"),
    "typed.csv": table("input, output", ' {x} , "{y}"', "\n\n,\n"),
    "title.csv": table("My words,\n\ninput,output"),
    "other-order.csv": table("output,note,input", '"{y}",seen,{x}'),
    "index.csv": table(",input,output", '{n},{x},"{y}"'),
    "r.tsv": table('"input"\t"output"', '"{n}"\t"{x}"\t"{y}"'),
    "packed.csv.gz": gzip.compress(table().encode()),
    "decomposed.csv": table().replace("é", "e\u0301"),
    "records.json": json.dumps(RECORDS),
    "notepad.JSON": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "pairs.json": json.dumps(PAIRS),
    "dict.json": json.dumps(dict(PAIRS)),
    "records.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, PAIRS)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_pairs_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, name, FILES[name]) == PAIRS


@pytest.mark.parametrize(
    "source",
    [
        PAIRS + PAIRS[:2],
        RECORDS,
        dict(PAIRS),
        np.array(PAIRS),
        pd.Series(dict(PAIRS)),
        pd.DataFrame(PAIRS, columns=["word", "meaning"]),
        pd.DataFrame(RECORDS),
        pd.DataFrame(RECORDS).reset_index(),
        pd.DataFrame(RECORDS).to_dict("list"),
        list(pd.DataFrame(RECORDS).itertuples(index=False)),
    ],
)
def test_pairs_in_memory(source):
    assert read_pairs("words", source) == PAIRS


def test_numbers_keep_their_spelling(tmp_path):
    assert read(tmp_path, "n.json", "[[1, 2.50], [1e3, true]]") == [("1", "2.50"), ("1e3", "true")]
    assert read(tmp_path, "n.jsonl", '{"input": 0, "output": 1}') == [("0", "1")]
    with pytest.warns(UserWarning, match=r"\('2', ''\)"):
        assert read_pairs("next", pd.DataFrame({"n": [0, 2], "m": [1, None]})) == [("0", "1")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "input,output\nv,w\na,b\nv,vi\nc\n,d\na,b\n"),
        ("a.json", '{"v": "w", "a": "b", "v": "vi", "c": null, " ": "d"}'),
        ("a.jsonl", '["v","w"]\n["a","b"]\n["v","vi"]\n{"input":"c"}\n[NaN,"d"]'),
    ],
)
def test_one_warning_names_the_dropped_pairs(tmp_path, name, content):
    with pytest.warns(UserWarning, match="'words' keeps 1 of its 5") as caught:
        assert read(tmp_path, name, content) == [("a", "b")]
    (warning,) = caught
    for pair in [("v", "w"), ("v", "vi"), ("c", ""), ("", "d")]:
        assert repr(pair) in str(warning.message)


def test_a_pair_that_looks_like_the_header_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="'hot,cold' above it for a title"):
        read(tmp_path, "a.csv", "hot,cold\ninput,output\nup,down\n")
    with pytest.warns(UserWarning, match="Line 3 .* repeats the header"):
        assert len(read(tmp_path, "a.csv", "input,output\nup,down\ninput,output\n")) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "cat,cats\ndog,dogs\n", "line 1, 'cat,cats', may be a header or a pair"),
        ("a.csv", "Capitals\ncountry,capital\nPeru,Lima\n", "line 2, 'country,capital'"),
        ("a.txt", "cat cats\ndog dogs\n", "one column"),
        ("a.csv", "input,output\ncat,cats,noun\ngo,goes,verb\n", "Give every column a name"),
        ("a.csv", "input,output\nPeru,Lima\nUSA,Washington, D.C.\n", "Line 3 .* quotes"),
        ("a.csv", 'input,output\na,"b\nc,d\ne,f\n', "quote is left open"),
        ("a.csv", "input,output,answer\na,b,c\n", "Exactly one"),
        ("a.csv", "input,output\n", "no usable pair"),
        ("a.csv", "", "is empty"),
        ("a.json", "", "no usable pair"),
        ("a.csv", "list,input,output\ner,tall,taller\nest,tall,tallest\n", "several lists"),
        ("a.json", '[["a", "b"],\n]', "not valid JSON at line"),
        ("a.json", '[{"word": "a", "plural": "as"}]', "Record 1 has the names 'word', 'plural'"),
        ("a.json", '{"big": ["large", "huge"]}', "one text or number"),
        ("a.json", '["ab", "cd", "ef"]', "Entry 1 is 'ab'"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path, name, content)
    assert "'words'" in str(caught.value)


def test_unclear_sources_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        read_pairs("words", tmp_path / "absent.json")
    with pytest.raises(ValueError, match="Sort it"):
        read_pairs("words", set(PAIRS))
    with pytest.raises(ValueError, match="DataFrame has the names 'a', 'b', 'c'"):
        read_pairs("words", pd.DataFrame([[1, 2, 3]], columns=list("abc")))


def test_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(pair_lists, "MOST_PAIRS", len(PAIRS))
    monkeypatch.setattr(pair_lists, "MOST_BYTES", 200)
    assert read_pairs("words", PAIRS) == PAIRS
    with pytest.raises(ValueError, match="over 5 pairs"):
        read_pairs("words", iter(lambda: ("without", "end"), None))
    for name, content in [("a.json", b" " * 201), ("a.json.gz", gzip.compress(b" " * 201))]:
        with pytest.raises(ValueError, match="MB, the limit"):
            read(tmp_path, name, content)


def test_the_published_lists_load():
    if "FACTORLENS_REFERENCE_DIR" not in os.environ:
        pytest.skip("FACTORLENS_REFERENCE_DIR is not set")
    paths = list(Path(os.environ["FACTORLENS_REFERENCE_DIR"], "relations").glob("*.json"))
    assert len(paths) == 10
    warnings.filterwarnings("ignore", "The relation '(next|prev)_item'")  # v, w and v, vi
    for path in paths:
        frame = pd.DataFrame(json.loads(path.read_bytes())).drop_duplicates("input", keep=False)
        expected = zip(frame["input"].str.strip(), frame["output"].str.strip(), strict=True)
        assert read_pairs(path.stem, str(path)) == list(expected)
