import re

import factorlens as fl
from factorlens.report.text import Panel, Section, readable_table, write_report
from helpers import Shift, tiny

NAME = "<script>$x_{$ & more"


class OddName(Shift):
    latents = {NAME: fl.Continuous()}  # noqa: RUF012

    def sample_latents(self, batch, draw):
        return {NAME: draw.normal(batch)}

    def g(self, x, latents):
        return x + latents[NAME][:, None, None]


def test_users_text_stays_text_and_the_page_needs_no_other_file(tmp_path):
    result = fl.probe(tiny("implicit", OddName()), OddName(), NAME, n_episodes=32)
    table = readable_table(result.to_frame()).rename(columns={"": NAME})
    section = Section(NAME, NAME, [Panel(NAME, result.plot, table)], table)
    write_report(tmp_path / "page.html", NAME, [section], NAME)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for html in (page, result._repr_html_()):
        assert "<script" not in html
        assert "&lt;script&gt;$x_{$ &amp; more" in html
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "data:image/png" in page


def test_the_bars_are_the_tables_scores():
    model = tiny("implicit")
    result = fl.probe(model, model.task, "w", n_episodes=32)
    ax = result.plot()
    assert [bar.get_width() for bar in ax.patches] == result.to_frame()["score"].tolist()
    assert ax.get_yticklabels()[0].get_text() == "blocks.0.hook_resid_post @ query"


def test_the_curves_are_the_tables_scores():
    model = tiny("implicit")
    result = fl.evaluate(model, model.task, n_episodes=32)
    ends = {line.get_label(): line.get_ydata()[-1] for line in result.plot().lines}
    assert ends == {
        "model": result.score,
        "ridge": result.reference,
        "context free": result.context_free,
    }
