"""Symbolic Raven's matrices, from Mittal et al., with the rules of Guo et al. (2023)."""

from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from matplotlib.axes import Axes
from torch import Tensor

import factorlens as fl

from ._support.lookup import HeldOutCombinations
from ._support.options import check_choice

Rows = Int[Tensor, "batch n 3 attribute"]
"""As drawn: a row's first two cells, then the third cell that the decoy rules would give."""
Starts = Float[Tensor, "batch n 2 attribute"]
Cells = Float[Tensor, "batch n attribute"]
Candidates = Int[Tensor, "batch n_query candidate attribute"]

LOWEST, HIGHEST = 1, 39
N_ATTRIBUTES = 4
RULES = ("constant", "a+b", "(-1,-2)", "a-b", "+2", "min", "max")
"""Those that puzzles use. Rules of one family can have the same first two cells."""
FAMILIES = ((0, 1), (2, 3), (4, 5, 6))
N_HELD_OUT = 300

# The rules that step from a to b and from b to c, by their place among all 13.
_STEPS = {0: (0, 0), 2: (-1, -2), 4: (2, 2)} | dict(
    enumerate([(1, 1), (-1, -1), (-2, -2), (1, 2), (2, 1), (-2, -1)], start=len(RULES))
)
_N_ALL_RULES = 13
_N_CANDIDATES, _N_PROPOSALS = 8, 24
_LEAST_CHANCE = 1e-30


class _Rules(HeldOutCombinations):
    """Tables over the first two cells of a row, a and b, with an unused index 0.

    Attributes:
        third: `[13, a, b]`, the last cell under each rule, whether or not the rule applies.
        applies: `[13, a, b]`, whether the first two cells suit the rule, and the third is in range.
        starts: `[rule, other, start, 2]`, the first two cells of every row that two of the seven
            rules allow, and in which no other rule holds. It is padded, and a rule with itself
            gives all of its own rows.
        n_starts: `[rule, other]`, how many there are.
        decoys: `[rule, 2]`, the other rules of the same family; the only one twice.
    """

    def __init__(self) -> None:
        super().__init__(_hold_out())
        values = torch.arange(HIGHEST + 1)
        a, b = torch.meshgrid(values, values, indexing="ij")
        self.third = third = _third_cells(a, b)
        self.applies = (third >= LOWEST) & (third <= HIGHEST) & (a >= LOWEST) & (b >= LOWEST)
        for rule, steps in _STEPS.items():
            self.applies[rule] &= b - a == steps[0]
        self.applies[5:7] &= a != b  # or every constant row would also be a minimum and a maximum
        n_fitting = ((third[:, None] == third) & self.applies).sum(1)
        unambiguous = (self.applies & (n_fitting == 1))[: len(RULES)]
        both = (unambiguous[:, None] & unambiguous).flatten(2)
        flat = both.long().argsort(dim=-1, descending=True, stable=True)
        self.starts = torch.stack([flat // len(values), flat % len(values)], dim=-1)
        self.n_starts = both.sum(-1)
        others = [[o for o in family if o != rule] for family in FAMILIES for rule in family]
        self.decoys = torch.tensor([(each * 2)[:2] for each in others])


def _third_cells(a: Shaped[Tensor, "..."], b: Shaped[Tensor, "..."]) -> Shaped[Tensor, "13 ..."]:
    cells = {rule: b + steps[1] for rule, steps in _STEPS.items()}
    cells |= {1: a + b, 3: a - b, 5: torch.minimum(a, b), 6: torch.maximum(a, b)}
    return torch.stack([cells[rule] for rule in range(_N_ALL_RULES)])


def _hold_out() -> Bool[Tensor, "rule rule rule rule"]:
    """Whole combinations of families, so that a decoy is held out exactly when the truth is.

    With single combinations, knowing which are held out would give most of their answers away.
    """
    blocks = list(product(FAMILIES, repeat=N_ATTRIBUTES))
    state = np.random.RandomState(0)  # NumPy freezes its streams
    while True:
        chosen = torch.zeros((len(RULES),) * N_ATTRIBUTES, dtype=torch.bool)
        for index in state.permutation(len(blocks)):
            if chosen.sum() < N_HELD_OUT:
                chosen[tuple(torch.tensor(list(product(*blocks[index]))).T)] = True
        has_every_rule = all(len(rules.unique()) == len(RULES) for rules in chosen.nonzero().T)
        if chosen.sum() == N_HELD_OUT and has_every_rule:
            return chosen


class Raven(fl.Task):
    """x is the first two cells of a row, and y the third. A cell has four values from 1 to 39.

    Each attribute follows one rule in all rows: the latent `rules` numbers constant, a+b, the
    steps (-1, -2), a-b, +2, min and max. The model predicts a cell, and is right if the nearest of
    `extras["candidates"]` is the one at `extras["answer"]`. The `test` and `ood` splits both have
    the 300 held-out combinations of rules, and `validation` has the other 2,101.

    Args:
        distractors: With `"paired"`, the candidates and the last row say nothing about the answer.
            `"authors"` completes the last row under other rules, which gives much of it away.
        n_context: The number of complete rows.
    """

    has_ood_split = True
    metric = "candidate_accuracy"
    reference_name = "Bayes"
    training = fl.TrainingSettings(steps=3000, batch_size=256, optimizer="muon", lr=5e-3)
    training_queries = 4

    def __init__(self, *, distractors: str = "paired", n_context: fl.ContextLength = 2) -> None:
        self.distractors = check_choice("distractors", distractors, ("paired", "authors"))
        self.n_context = n_context
        self.latents = {"rules": fl.Categorical(len(RULES), shape=N_ATTRIBUTES)}
        self.x = fl.Continuous((2, N_ATTRIBUTES), mean=20, std=10)
        self.y = fl.Continuous(N_ATTRIBUTES, mean=20, std=10)

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"rules": _rules(draw.device).draw(batch, draw)}

    def in_split(self, latents: fl.Latents, split: str) -> Bool[Tensor, " batch"]:
        return _rules(latents["rules"].device).in_split(*latents["rules"].unbind(-1), split=split)

    def sample_inputs(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Rows:
        rules = latents["rules"][:, None].expand(*shape, -1)
        return _sample_rows(rules, rules, draw)

    def sample_queries(self, shape: tuple[int, int], latents: fl.Latents, draw: fl.Draw) -> Rows:
        if self.distractors == "authors":
            return self.sample_inputs(shape, latents, draw)
        rules = latents["rules"][:, None].expand(*shape, -1)
        decoys = _rules(draw.device).decoys[rules, draw.integers(2, rules.shape)]
        return _sample_rows(rules, decoys, draw)

    def render(self, x: Rows, draw: fl.Draw) -> Starts:
        return x[:, :, :2].float()

    def g(self, x: Rows | Starts, latents: fl.Latents) -> Cells:
        """A rule that the first two cells do not suit still gives its last step, kept in range."""
        a, b = x[:, :, 0].long(), x[:, :, 1].long()
        cells = _rules(x.device).third[latents["rules"][:, None], a, b]
        return cells.clamp(LOWEST, HIGHEST).float()

    def decode(self, x: Starts, latents: fl.Latents) -> Cells:
        """The expected third cell."""
        return torch.einsum("rbna,bar->bna", _cells_by_rule(x), latents["rules"])

    def decoder_loss(self, latents: fl.Latents, episodes: fl.Episodes) -> Float[Tensor, ""]:
        """The negative log-likelihood of the true cell. A mix of wrong rules can have its mean."""
        is_right = _cells_by_rule(episodes.x_query) == episodes.y_query
        chances = (is_right.permute(1, 2, 3, 0) * latents["rules"][:, None]).sum(-1)
        return -chances.clamp(min=_LEAST_CHANCE).log().mean()

    def extras(self, x: Rows, n_query: int, latents: fl.Latents, draw: fl.Draw) -> dict[str, Any]:
        queries = x[:, -n_query:]
        truth = self.g(queries, latents).long()
        candidates = _paired_candidates(truth, queries[:, :, 2], draw)
        if self.distractors == "authors":
            candidates = _first_distinct(
                torch.cat([truth[:, :, None], _other_completions(queries, draw), candidates], dim=2)
            )
        order = draw.uniform(candidates.shape[:3]).argsort(dim=-1)
        return {
            "candidates": candidates.take_along_dim(order[..., None], dim=2),
            "answer": order.argmin(-1),  # the truth was first
        }

    def loss(self, predictions: Cells, episodes: fl.Episodes) -> Float[Tensor, ""]:
        """The absolute error. A squared one would neglect the small steps that tell rules apart."""
        truth = episodes.y[:, -predictions.shape[1] :]
        return F.l1_loss(self.y.to_standard(predictions), self.y.to_standard(truth))

    def score(self, predictions: Cells, episodes: fl.Episodes) -> Float[Tensor, "batch n_query"]:
        distances = (episodes.extras["candidates"] - predictions[:, :, None]).square().sum(-1)
        return torch.eq(distances.argmin(-1), episodes.extras["answer"]).float()

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """Exact. No row fits two rules, so one row is enough to know them."""
        tables = _rules(episodes.device)
        a, b = episodes.x_context.long().unbind(2)
        fits = tables.applies[:, a, b] & (tables.third[:, a, b] == episodes.y_context)
        possible = fits[: len(RULES)].all(2).permute(1, 2, 0)
        if not possible.any(-1).all():
            raise ValueError("No rule explains some of these contexts' rows.")
        return {"rules": F.normalize(possible.float(), p=1, dim=-1)}

    def reference(self, episodes: fl.Episodes) -> Cells:
        return self.decode(episodes.x_query, self.posterior(episodes))

    def context_free(self, episodes: fl.Episodes) -> Cells:
        """Each attribute's likeliest third cell, given only the first two of its row."""
        tables, device = _Rules.shared(), episodes.device
        chances = torch.zeros((HIGHEST + 1,) * 3, dtype=torch.float32, device="cpu")
        for rule, decoys in enumerate(tables.decoys.tolist()):
            for other in decoys if self.distractors == "paired" else [rule]:
                a, b = tables.starts[rule, other, : tables.n_starts[rule, other]].T
                chances[a, b, tables.third[rule, a, b]] += 1 / len(a)
        return chances.argmax(-1).to(device)[episodes.x_query.long().unbind(2)].float()

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        """The matrix, and under it the first query's candidates."""

        def draw_cell(left: float, top: int, text: str, colour: str) -> None:
            box = {"boxstyle": "round,pad=0.5", "facecolor": colour, "edgecolor": "0.4"}
            ax.text(left, top, text, ha="center", va="center", family="monospace", bbox=box)

        n_rows, answer = episode.n_context + 1, int(episode.extras["answer"][0, 0])
        cells = torch.cat([episode.x[0], episode.y[0, :, None]], dim=1)[:n_rows].flatten(0, 1)
        cells = torch.cat([cells.long(), episode.extras["candidates"][0, 0]])
        texts = [" ".join(f"{value:2}" for value in cell) for cell in cells.tolist()]
        texts[3 * n_rows - 1] = "?".center(len(texts[0]))
        for number, text in enumerate(texts[: 3 * n_rows]):
            draw_cell(number % 3 + 0.5, number // 3, text, "white")
        for number, text in enumerate(texts[3 * n_rows :]):
            colour = "#F6CDB0" if number == answer else "0.93"
            draw_cell(number % 4, n_rows + 1 + number // 4, text, colour)
        ax.text(1.5, n_rows + 0.2, "Candidates, with the answer marked", ha="center", va="center")
        ax.set(xlim=(-0.6, 3.6), ylim=(n_rows + 2.6, -0.6))
        ax.set_title("Rules: " + ",  ".join(RULES[rule] for rule in episode.latents["rules"][0]))
        ax.set_axis_off()


def _rules(device: torch.device) -> _Rules:
    return _Rules.shared().on(device)


def _cells_by_rule(x: Starts) -> Float[Tensor, "rule batch n attribute"]:
    return _third_cells(x[:, :, 0], x[:, :, 1])[: len(RULES)].clamp(LOWEST, HIGHEST)


def _sample_rows(
    rules: Int[Tensor, "batch n attribute"], decoys: Int[Tensor, "batch n attribute"], draw: fl.Draw
) -> Rows:
    """Uniform over the first two cells that both rules allow."""
    tables = _rules(draw.device)
    choice = draw.integers(2**31 - 1, rules.shape) % tables.n_starts[rules, decoys]
    a, b = tables.starts[rules, decoys, choice].unbind(-1)
    return torch.stack([a, b, tables.third[decoys, a, b]], dim=2)


def _paired_candidates(
    truth: Int[Tensor, "batch n attribute"], decoy: Int[Tensor, "batch n attribute"], draw: fl.Draw
) -> Candidates:
    """Every mix of truth and decoy on three random attributes, with the truth first."""
    # They coincide where a counterfactual's base is asked the query of other rules.
    decoy = decoy.where(decoy != truth, truth % HIGHEST + 1)
    bit = draw.uniform(truth.shape).argsort(dim=-1)[:, :, None]  # no candidate has bit 3
    takes_decoy = torch.arange(_N_CANDIDATES, device=draw.device)[:, None] >> bit & 1
    return decoy[:, :, None].where(takes_decoy.bool(), truth[:, :, None])


def _other_completions(rows: Rows, draw: fl.Draw) -> Candidates:
    """Third cells under random combinations of the rules that the first two cells suit."""
    tables = _rules(draw.device)
    a, b = rows[:, :, None, 0], rows[:, :, None, 1]
    keys = draw.uniform(len(tables.third), *rows.shape[:2], _N_PROPOSALS, N_ATTRIBUTES)
    return tables.third[(keys + tables.applies[:, a, b]).argmax(0), a, b]


def _first_distinct(cells: Candidates) -> Candidates:
    same = (cells[:, :, :, None] == cells[:, :, None]).all(-1)
    is_repeat = same.tril(-1).any(-1).long()
    first = is_repeat.argsort(dim=-1, stable=True)[..., :_N_CANDIDATES]
    return cells.take_along_dim(first[..., None], dim=2)
