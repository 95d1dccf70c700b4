"""Self-contained HTML pages. Every text is escaped."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from factorlens.core.storage import write_file
from factorlens.report.labels import literal


@dataclass(frozen=True)
class Panel:
    """A plot, with its numbers underneath if there is a table."""

    title: str
    draw: Callable[[Axes], object]
    table: pd.DataFrame | None = None
    height: float = 3.6


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    panels: Sequence[Panel] = ()
    table: pd.DataFrame | None = None
    entries: Sequence[tuple[str, str]] = ()  # names with their texts, before the table


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'<meta name="generator" content="factorlens">' in file.read(1024)


def write_report(path: Path, title: str, sections: Sequence[Section], footer: str) -> None:
    page = _templates().get_template("report.html")
    write_file(path, page.render(title=title, sections=sections, footer=footer).encode())


def table_html(caption: str, table: pd.DataFrame) -> str:
    return _templates().get_template("table.html").render(caption=caption, table=table)


def panel_png(panel: Panel, *, titled: bool = False) -> bytes:
    figure = Figure(figsize=(5.6, panel.height), layout="constrained")
    if titled:
        figure.suptitle(literal(panel.title))
    panel.draw(figure.subplots())
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=160, metadata={"Software": None})
    return png.getvalue()


def _picture(panel: Panel) -> str:
    return "data:image/png;base64," + base64.b64encode(panel_png(panel)).decode()


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["picture"] = _picture
    return environment
