"""A model of format 1 names only its file, which must be read as it was when the model was made."""

import pytest

import factorlens as fl
from factorlens.core.registry import TaskRecord, describe_task, rebuild_task

PAIRS = [(x, x.upper()) for x in "abcdefghijklmnopqrst"]
ROWS = [",".join(pair) for pair in PAIRS]
RUSSIAN = [(a + b, b + a) for a in "кшдбж" for b in "иёяю"]
GARBLED = [tuple(text.encode("cp1251").decode("cp1252") for text in pair) for pair in RUSSIAN]
FILES = {
    "title": (["My list, v2", "input,output", *ROWS], PAIRS),
    "header": (["input,output", *ROWS, "input,output"], [*PAIRS, ("input", "output")]),
    "total": (["input,output", *ROWS, "Total,20"], [*PAIRS, ("Total", "20")]),
    "code page": (["input,output", *map(",".join, RUSSIAN)], GARBLED),
}


@pytest.mark.parametrize("name", FILES)
def test_it_gets_the_pairs_that_it_was_trained_on(name, tmp_path):
    lines, as_read_then = FILES[name]
    (path := tmp_path / "list.csv").write_bytes("\n".join(lines).encode("cp1251"))
    record = describe_task(fl.make_task("text_relations", relations=PAIRS))
    record |= {"options": {"relations": str(path)}, "unsaved_options": [], "data": None}
    assert sorted(rebuild_task(TaskRecord(**record), {}).pairs("list")) == sorted(as_read_then)
