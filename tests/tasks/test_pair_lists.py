import csv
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
    "excel.csv": table("input;answer;;", "{x};{y};;", "\r\n"),
    "bom.csv": table().encode("utf-8-sig"),
    "unicode.txt": table("input\toutput", "{x}\t{y}", "\r\n").encode("utf-16"),
    "typed.csv": table("input, output", ' {x} , "{y}"', "\n\n,\n"),
    "title.csv": table("My words,\n\ninput,output"),
    "other-order.csv": table("output,note,input", '"{y}",seen,{x}'),
    "index.csv": table(",input,output", '{n},{x},"{y}"'),
    "r.tsv": table('"input"\t"output"', '"{n}"\t"{x}"\t"{y}"'),
    "r.csv": table('"input","output"', '"{n}","{x}","{y}"'),
    "markdown.txt": table("```\n| input | output |\n|---|:---|", "| {x} | {y} |") + "```\n",
    "comments.csv": table("# Words, by me\nInput and output, v2, final\ninput,output"),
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
        dict(PAIRS).items(),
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


RUSSIAN = "cat кошка dog собака house дом water вода"
CHINESE = "cat 猫 dog 狗 house 房子 water 水 friend 朋友"


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", RUSSIAN),
        ("koi8-r", RUSSIAN),
        ("cp1250", "cat kočka dog pes house dům river řeka friend přítel city město"),
        ("gbk", CHINESE),
        ("utf-8", CHINESE),
        ("cp1252", "summer été boy garçon window fenêtre"),
        ("cp1252", "street Straße door Tür girl Mädchen"),
        ("cp1252", "boy niño tree árbol song canción"),
    ],
)
def test_lists_in_a_local_code_page(tmp_path, encoding, words):
    pairs = list(zip(words.split()[::2], words.split()[1::2], strict=True))
    text = "input,output\r\n" + "".join(f"{x},{y}\r\n" for x, y in pairs)
    assert read(tmp_path, "a.csv", text.encode(encoding)) == pairs


def test_a_first_accent_far_down_the_file(tmp_path):
    text = "input,output\n" + "".join(f"{n},{'x' * 300}\n" for n in range(1000)) + "summer,été\n"
    assert read(tmp_path, "a.csv", text)[-1] == ("summer", "été")


QUOTES = [
    [("inch", '"'), ("foot", "'"), ("ditto", '"')],
    [('"', "inch"), ('"a', "b"), ("c", 'd"')],
    [('"', '"'), ("a", "b")],
    [('"Hi," she said', "speech"), ("nail", '5"'), ("word", '"word"')],
]


@pytest.mark.parametrize("pairs", QUOTES)
def test_quotes_between_tabs_are_read_as_they_were_typed(tmp_path, pairs):
    text = "input\toutput\n" + "".join(f"{x}\t{y}\n" for x, y in pairs)
    assert read(tmp_path, "a.tsv", text) == pairs


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "pairs", [*QUOTES, [("a", "b\tc"), ("d", "e")], [("a", "b\nc"), ("d", "e")]]
)
def test_quotes_that_pandas_writes_are_undone(tmp_path, pairs, quoting, separator):
    frame = pd.DataFrame(pairs, columns=["input", "output"])
    text = frame.to_csv(sep=separator, quoting=quoting, index=False)
    assert read(tmp_path, "a.txt", text) == pairs


def test_a_note_in_quotes_does_not_make_the_other_quotes_vanish(tmp_path):
    with pytest.warns(UserWarning, match="keeps 1 of its 2"):
        assert read(tmp_path, "a.tsv", 'input\toutput\na\t"a"\nFrom "B"\n') == [("a", '"a"')]


def test_the_opposite_of_output_is_no_header_among_opposites(tmp_path):
    text = "input,output\nhot,cold\noutput,input\ncold,hot\n"
    assert read(tmp_path, "a.csv", text)[1] == ("output", "input")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "cat,cats\ndog,dogs\n", "line 1, 'cat,cats', may be a header or a pair"),
        ("a.csv", "Capitals\ncountry,capital\nPeru,Lima\n", "line 2, 'country,capital'"),
        ("a.txt", "cat cats\ndog dogs\n", "one column"),
        ("a.csv", "input,output\ncat,cats,noun\ngo,goes,verb\n", "Give every column a name"),
        ("a.csv", "input,output\nPeru,Lima\nUSA,Washington, D.C.\n", "Line 3 .* quotes"),
        ("a.csv", 'input,output\na,"b\nc,d\ne,f\n', "quote is left open"),
        ("a.csv", 'input,output\ninch,"\nfoot,\'\nditto,"\n', "line 2 .* quote is left open"),
        ("a.csv", 'input,output\na,b\n"Hi" she said,c\n', "line 3 .* closed too early"),
        ("a.tsv", 'input\toutput\na\t"a"\nb\t"b"\n', "Line 2 .* may or may not be part"),
        ("a.csv", "input,output\n1,Adams, John\n2,Polk, James\n", "Line 2 .* 3 fields.* quotes"),
        ("a.tsv", "input\toutput\n1\tAdams\tJohn\n2\tPolk\tJames\n", "Line 2 .* 3 fields"),
        ("a.csv", "input,output,note\na,b\nUSA,Washington, D.C.\n", "Line 3 .* quotes"),
        ("a.csv", "input,output,note\na,1,\nb,1,000,\n", "Line 3 .* 4 fields.* quotes"),
        ("a.csv", "input,output\na,b\nc;d\ne,f\n", "Line 3 .* is one cell"),
        ("a.csv", "hot,cold\ninput,output\nup,down\n", "Line 1 .* a title or a pair"),
        ("a.csv", "input,output\nup,down\n\ufeffInput,Answer\na,b\n", "Line 3 .* repeats the"),
        ("a.csv", "input,output\nup,down\noutput,input\na,b\n", "Line 3 .* repeats the header"),
        ("a.csv", "input,output\na,b\n# Smith, 2020\nc,d\n", "Line 3 .* a note or a pair"),
        ("a.csv", "input,output\na,b\nc,d\nTotal,2\n", "Line 4 .* a note or a pair"),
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
