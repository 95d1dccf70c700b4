"""A table with a row for each cell and a column for each gene."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from .._support import first_rules
from .._support.first_rules import Rules
from .._support.numerals import decimal_mark, read_number
from .._support.spelling import plain
from .._support.tables import Row, column_name, parse_table, read_text
from .conditions import LABEL_COLUMNS, find_label_column
from .matrix import Screen
from .targets import MISSING

_SEPARATORS = "\t;|, "
_MOST_BYTES = 4 * 10**9
_VALUES_A_BLOCK = 500_000
_MOST_ODD_NAMES = 30  # more are a species' way to name genes, as in flies
# Names are compared in lower case and without punctuation.
_TOTALS = ("totalumi", "totalumis", "totalcounts", "ncounts", "ncountrna", "numi", "librarysize")
_ANNOTATIONS = re.compile(
    r"|x|unnamed\d+|index|id|row|cell|.*(barcode|cellid)|origident|"
    r"(gemgroup|batch|lane|sample|replicate|donor|patient|plate|well|channel)(id|number)?|"
    r"timepoint|dose|moi|age|sex|phase|(cell)?(type|cycle)|.*pseudotime|latenttime|sizefactors?|"
    r"(n|num)(genes?|features?|counts?|umis?|reads|guides|perts).*|.*(umi|read|guide)counts?|"
    r"total.*|log(1p|2|10).*|coverage|sum|detected|complexity|"
    r"leiden.*|louvain.*|kmeans.*|.*cluster(s|id|label)?\d*|.*snnres.*|res\d+|"
    r"x?(umap|tsne|pca?|dc|diffmap|phate|harmony|lsi|scvi)(\d+|x|y)|"
    r".*(score|doublet|scrublet|percent|fraction|mitoratio).*|"
    r"pct(counts.*|mt|mito|ribo|hb)|(mt|mito|ribo)(pct|frac|ratio)"  # PCTP is a gene
)
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


class TableOptions(NamedTuple):
    """Those of `GeneExpression`."""

    not_genes: Sequence[str] = ()
    also_genes: Sequence[str] = ()
    decimal: str | None = None


def read_table(path: Path, column: str | None, options: TableOptions, rules: Rules) -> Screen:
    names = LABEL_COLUMNS if column is None else [column_name(column)]
    table = parse_table(read_text(path, _MOST_BYTES), path, _SEPARATORS, [names])
    header = [name if rules is Rules.FIRST else plain(name) for name in table.header.cells]
    label = find_label_column(header, column, f"The header of {path} (line {table.header.line})")
    size = max(16, _VALUES_A_BLOCK // len(header))
    blocks = iter(lambda: list(itertools.islice(table.rows, size)), [])
    if (first := next(blocks, None)) is None:
        raise ValueError(f"{path} has a header but no cells.")
    genes, totals = _sort_columns(header, first, label, options, path, rules)
    decimal = options.decimal or _find_decimal(first, genes + totals, path)

    labels, pieces, depths = [], [], []
    for block in itertools.chain([first], blocks):
        for line, cells, _ in block:
            if (cells[label] or cells[0]).strip(" :").casefold() in _SUMMARIES:
                raise ValueError(f"Line {line} of {path} is a summary and no cell. Remove it.")
            labels.append(cells[label])
        pieces.append(sparse.csr_matrix(_numbers(block, genes, decimal, header, path)))
        depths.append(_numbers(block, totals, decimal, header, path))
    return Screen(
        matrix=sparse.vstack(pieces, format="csr"),
        genes=[header[index] for index in genes],
        labels=labels,
        column=header[label],
        totals=np.concatenate(depths)[:, 0] if totals else None,
    )


def _sort_columns(
    header: list[str],
    block: list[Row],
    label: int,
    options: TableOptions,
    path: Path,
    rules: Rules,
) -> tuple[list[int], list[int]]:
    """The columns that are genes, and the one with each cell's total count, if there is one."""
    folded = [name.casefold() for name in header]
    if repeated := [name for name, count in Counter(folded).items() if name and count > 1]:
        raise ValueError(f"{path} has several columns called {repeated[0]!r}. Rename or drop one.")
    left_out = _named("not_genes", options.not_genes, folded, path) | {label}
    kept = _named("also_genes", options.also_genes, folded, path)
    if both := kept & left_out:
        raise ValueError(
            f"also_genes names {header[min(both)]!r}, which is labels or in not_genes."
        )
    bare = {
        index: re.sub(r"[\W_]", "", name)
        for index, name in enumerate(folded)
        if index not in left_out and index not in kept
    }
    totals = [index for index, name in bare.items() if name in _TOTALS]
    if len(totals) > 1:
        raise ValueError(
            f"{path} has several columns of total counts: {[header[index] for index in totals]}. "
            "List all but one in not_genes=."
        )
    annotations = first_rules.ANNOTATIONS if rules is Rules.FIRST else _ANNOTATIONS
    genes = {
        index: header[index]
        for index, name in bare.items()
        if name not in _TOTALS
        and not annotations.fullmatch(name)
        and not _is_text([row.cells[index] for row in block])
    }
    if not genes and not kept:
        raise ValueError(f"{path} has no column of numbers that could be a gene.")
    odd = [] if rules is Rules.FIRST else _named_unlike_the_rest(genes)
    if rules is Rules.NEW and (odd := odd + _named_like_components(header, bare)):
        raise ValueError(
            f"The columns {[header[index] for index in odd]} of {path} are named unlike its genes, "
            "or like components, and may or may not be genes. List each in not_genes= or in "
            "also_genes=."
        )
    return sorted((genes.keys() - odd) | kept), totals


def _named(option: str, names: Sequence[str], folded: list[str], path: Path) -> set[int]:
    places = {plain(name): index for index, name in enumerate(folded)}
    if unknown := [name for name in names if plain(name).casefold() not in places]:
        raise ValueError(f"{option} names {unknown}, but {path} has no such column.")
    return {places[plain(name).casefold()] for name in names}


def _named_unlike_the_rest(names: dict[int, str]) -> list[int]:
    signs = (
        r"[_\s%#()]",  # guide_count
        r"^[^A-Z]*[a-z][^A-Z]*$",  # day
        r"^(?!C\w+orf\d).*[a-z]{2}",  # Day, but not C1orf112
    )
    odd: set[int] = set()
    for sign in signs:
        found = {index for index, name in names.items() if re.search(sign, name)}
        if len(found) <= _MOST_ODD_NAMES and 2 * len(found | odd) < len(names):
            odd |= found
    return sorted(odd)


def _named_like_components(header: list[str], bare: dict[int, str]) -> list[int]:
    """The genes PCA3 and DCX are, but a component comes with the first, or with its other axis."""
    names, partners = set(bare.values()), {"x": "y", "y": "x"}
    found = {at: re.fullmatch(r"(?i)(pca?|dc|lsi)(\d+|x|y)", header[at]) for at in bare}
    return [
        index
        for index, match in found.items()
        if match and match[1].lower() + partners.get(match[2].lower(), "1") not in names
    ]


def _is_text(values: list[str]) -> bool:
    """Whether a column holds only words. Badly written numbers must get an error instead."""
    present = [value for value in values if value.casefold() not in MISSING]
    return bool(present) and all(re.search(r"[^\W\d_eE]|^\D*$", value) for value in present)


def _find_decimal(block: list[Row], columns: list[int], path: Path) -> str:
    if mark := decimal_mark(row.cells[index] for row in block for index in columns):
        return mark
    cells = ((line, row[at]) for line, row, _ in block for at in columns)
    line, text = next((line, text) for line, text in cells if "," in text or "." in text)
    name, first, second = ("comma", ",", ".") if "," in text else ("point", ".", ",")
    raise ValueError(
        f"Line {line} of {path} has {text!r}, whose {name} may be a decimal mark or set thousands "
        f"apart. Pass decimal={first!r} for the first, or decimal={second!r} for the second."
    )


def _numbers(
    block: list[Row], columns: list[int], decimal: str, header: list[str], path: Path
) -> Float[np.ndarray, "rows columns"]:
    texts = [[row.cells[index] for index in columns] for row in block]
    read = {text: read_number(text, decimal) for text in set().union(*texts)}
    values = np.array([[read[text] for text in row] for row in texts], dtype=float)
    for row, index in np.argwhere(~np.isfinite(values))[:1]:
        raise ValueError(
            f"Line {block[row].line} of {path} has {texts[row][index]!r} in column "
            f"{header[columns[index]]!r}, which is no finite number with the decimal mark "
            f"{decimal!r}. Correct it, or pass the other mark as decimal=. If that column is no "
            "gene, list it in not_genes=."
        )
    return values
