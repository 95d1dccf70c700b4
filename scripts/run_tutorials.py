"""Run the examples of the docs, and write their real output and pictures into their pages.

    python scripts/run_tutorials.py [PAGE ...]

A page's `python` blocks run in order, in an empty folder, and its `py` blocks are only shown. What
a block prints goes into an output block under it. Its figures go to the pictures that the page
links directly under that, so a new figure needs a link with a description first.
"""

import argparse
import contextlib
import io
import math
import re
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    # The code of the results page takes minutes, and has a test of its own.
    if "```python\n" in page.read_text(encoding="utf-8") and page.name != "results.md"
]

# Other CPUs round differently, and training and DAS amplify that.
ABSOLUTE_NOISE, RELATIVE_NOISE = 0.05, 0.1

_WIDTH = 88
_OUTPUT_FENCE = '```text title="Output"'
_BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    rf"(?:\n{_OUTPUT_FENCE}\n(?P<output>.*?)^```\n)?"
    r"(?P<pictures>(?:\n!\[[^\n]*\)\n)*)",
    re.S | re.M,
)
_DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")


class Block(NamedTuple):
    """A block of code, with what the page shows under it and what it really gave."""

    match: re.Match[str]
    printed: str
    pictures: dict[Path, bytes]

    @property
    def shown(self) -> str:
        return self.match["output"] or ""


def run(page: Path) -> list[Block]:
    text, blocks = page.read_text(encoding="utf-8"), []
    names: dict[str, Any] = {"__name__": "example"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for match in _BLOCK.finditer(text):
            line = text.count("\n", 0, match.start("code"))
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                # The padding makes a traceback give the page's own line numbers.
                exec(compile("\n" * line + match["code"], page, "exec"), names)
            links = re.findall(r"\]\((.*)\)", match["pictures"])
            figures = [as_png(plt.figure(number)) for number in plt.get_fignums()]
            plt.close("all")
            if len(figures) != len(links):
                raise ValueError(
                    f"The block at {page}:{line} draws {len(figures)} figures, but "
                    f"{len(links)} pictures are linked under it."
                )
            printed = "".join(f"{folded(each)}\n" for each in stdout.getvalue().splitlines())
            pictures = {page.parent / link: png for link, png in zip(links, figures, strict=True)}
            blocks.append(Block(match, printed, pictures))
    return blocks


def folded(line: str) -> str:
    return textwrap.fill(line, _WIDTH, break_long_words=False, break_on_hyphens=False)


def as_png(figure: plt.Figure, *, dpi: int = 110) -> bytes:
    """With a palette, which makes a plot a third of the size."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=dpi)
    picture = Image.open(full).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        small, "png", optimize=True
    )
    return small.getvalue()


def agree(shown: str, printed: str) -> bool:
    """Whether the words and whole numbers are equal, and the decimals equal up to noise."""
    ours, theirs = _DECIMAL.split(shown), _DECIMAL.split(printed)
    if [words.split() for words in ours[::2]] != [words.split() for words in theirs[::2]]:
        return False
    return all(
        math.isclose(float(a), float(b), abs_tol=ABSOLUTE_NOISE, rel_tol=RELATIVE_NOISE)
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def rewrite(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    for block in reversed(run(page)):
        output = f"\n{_OUTPUT_FENCE}\n{block.printed}```\n" if block.printed else ""
        before, after = text[: block.match.end("code")], text[block.match.start("pictures") :]
        text = f"{before}```\n{output}{after}"
        for file, png in block.pictures.items():
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(png)
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, help="by default, all")
    plt.switch_backend("agg")
    for page in parser.parse_args().pages:
        start = time.process_time()
        rewrite(page.resolve())
        print(f"{page.name}: {time.process_time() - start:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
