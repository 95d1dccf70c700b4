"""Masked gene expression under CRISPR perturbations, from Mittal et al."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from torch import Tensor

import factorlens as fl
from factorlens.core.migrations import read_as_saved

from .._support.held_data import HoldsData
from .._support.lookup import Lookup
from .._support.options import check_choice, check_count, longest_context
from .cells import Cells, Choices, Relabel, read_cells
from .screens import Layout

_SPLITS = ("train", "validation", "test", "ood")
_VALIDATION_ONE_IN = 5
_GENES_PLOTTED = 24
_RANK = 32


class _Split(Lookup):
    """A condition has `size` cells from `start` on. The first `fresh` of them may be queries."""

    @torch.inference_mode(False)
    def __init__(self, cells: Cells, split: str, n_needed: int) -> None:
        # Cells with no label sort first, and belong to no condition.
        counts = torch.from_numpy(np.bincount(cells.of_cell + 1))
        is_test = split in ("test", "ood")
        self.start = counts.cumsum(0)[:-1]
        self.size = counts[1:] * torch.from_numpy(cells.is_held_out == is_test)
        reserved = self.size // _VALIDATION_ONE_IN * (not is_test)
        has_enough = self.size - reserved >= n_needed
        if split == "train":
            self.start, self.size = self.start + reserved, self.size - reserved
        self.fresh = reserved if split == "validation" else self.size
        self.drawn = (has_enough & (self.fresh > 0)).nonzero()[:, 0]


class GeneExpression(HoldsData):
    """Given cells under one perturbation, predict the masked half of another such cell's genes.

    `x[..., 0, :]` is a cell's log expression with zeros for the masked genes, `x[..., 1, :]` is 1
    where a gene is masked, and y is the whole cell. Only masked genes count in losses and scores.
    The latent `condition` indexes `conditions`, and `targets` marks which of `targets` it has.

    Args:
        data: The path of an .h5ad file or a delimited table, an AnnData object, or a download:
            `"cpa"` (the paper's), `"gears"`, `"scperturb"` or the small `"causalhg"`.
        n_genes: The most genes to keep: those that vary most over the training conditions.
        held_out: The share of perturbations that only the `test` and `ood` splits have.
        split_seed: Fixes which ones.
        scale: `"counts"` are normalised and logged, and `"log"` values are used as they are. By
            default whole numbers are counts.
        column: The column that names each cell's perturbation, if it has an unusual name.
        control: The control's label, if it is an unusual one, or `False` if there is none.
        not_genes: A table's further columns of numbers that are not genes.
        also_genes: A table's columns that are genes, though they are named like something else.
        decimal: A table's decimal mark, `"."` or `","`, if its numbers leave that open.
        relabel: What some labels mean, as `"A"` or `"A+B"`: a dict, or a function of the label.
        fingerprint: Refuse data that gives other genes, cells or splits than the task that had
            this among its `options`. Saved models use it.

    Attributes:
        genes: The names of y's components.
        conditions: Every condition, as `"control"`, `"A"` or `"A+B"`.
        targets: The genes that some condition perturbs. They need not be among `genes`.
    """

    genes: tuple[str, ...]
    conditions: tuple[str, ...]
    targets: tuple[str, ...]
    has_ood_split = True
    metric = "mse"
    reference_name = "context mean"
    why_no_g = "its cells are measured, so none has a known outcome under another perturbation"
    training = fl.TrainingSettings(steps=3000, batch_size=32)
    training_queries = 16
    _data_options = ("data", "fingerprint")

    def __init__(
        self,
        *,
        data: Any = "cpa",
        n_genes: int = 5000,
        n_context: fl.ContextLength = 40,
        held_out: float = 0.2,
        split_seed: int = 0,
        scale: str | None = None,
        column: str | None = None,
        control: str | Literal[False] | None = None,
        not_genes: Sequence[str] = (),
        fingerprint: str | None = None,
        also_genes: Sequence[str] = (),
        decimal: str | None = None,
        relabel: Relabel = None,
    ) -> None:
        longest = longest_context(n_context)
        check_count("n_genes", n_genes, at_least=2)
        check_count("split_seed", split_seed, at_least=0)
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must be above 0 and below 1, got {held_out}.")
        if scale is not None:
            check_choice("scale", scale, ("counts", "log"))
        if decimal is not None:
            check_choice("decimal", decimal, (".", ","))
        left_out, kept = ([n] if isinstance(n, str) else list(n) for n in (not_genes, also_genes))
        layout = Layout(column, left_out, kept, decimal)
        choices = Choices(n_genes, held_out, split_seed, scale, control, relabel)
        cells = read_as_saved(partial(read_cells, data, layout, choices), fingerprint)
        self._as_read = {"data": cells.held, "fingerprint": cells.fingerprint}
        self._as_read |= layout._asdict() | {"relabel": cells.relabel or None}
        self._cells, self.n_context = cells, n_context
        self.genes, self.conditions, self.targets = cells.genes, cells.conditions, cells.targets
        self._splits = {name: _Split(cells, name, longest + 1) for name in _SPLITS}
        self._gaussian: LowRankGaussian | None = None
        self.x = fl.Continuous((2, len(self.genes)), mean=cells.mean, std=cells.std)
        self.y = fl.Continuous(len(self.genes), mean=cells.mean, std=cells.std)
        self.latents = {
            "condition": fl.Categorical(len(self.conditions)),
            "targets": fl.Categorical(2, shape=len(self.targets)),
        }
        drawn = {*self._splits["train"].drawn.tolist(), *self._splits["test"].drawn.tolist()}
        if small := [name for index, name in enumerate(self.conditions) if index not in drawn]:
            warnings.warn(
                f"{len(small)} of {len(self.conditions)} conditions, such as {small[:5]}, have too "
                f"few cells for {longest} context cells and a query, and are never drawn. A "
                "smaller n_context keeps more of them.",
                stacklevel=2,
            )

    @property
    def training_conditions(self) -> tuple[str, ...]:
        """The conditions of the `train` and `validation` splits."""
        return tuple(np.array(self.conditions)[~self._cells.is_held_out].tolist())

    @property
    def held_out_conditions(self) -> tuple[str, ...]:
        """The conditions of the `test` and `ood` splits."""
        return tuple(np.array(self.conditions)[self._cells.is_held_out].tolist())

    def replace(self, **options: Any) -> Self:
        held = self._cells.held
        reading = {*Layout._fields, *(() if held.is_saved else Choices._fields)}
        changed = [n for n in reading & options.keys() if options[n] != self._options.get(n)]
        if changed and "data" not in options:
            if held.source is held or not self._is_as_read(held.source):
                raise ValueError(
                    f"Another {min(changed)} needs the data to be read again, but that has changed "
                    "or is gone since this task was made. Restore it, or pass it as data=."
                )
            options["data"] = held.source
        return super().replace(**{"fingerprint": None, **options})

    def _is_as_read(self, source: Any) -> bool:
        try:
            again = super().replace(data=source, fingerprint=self._cells.fingerprint)
        except (OSError, ValueError):
            return False
        return again._cells.digest == self._cells.digest

    def _data_digest(self) -> str:
        return self._cells.digest

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        drawn = self._splits[draw.split].on(draw.device).drawn
        if len(drawn) == 0:
            raise ValueError(
                f"No condition of the {draw.split} split has enough cells for "
                f"n_context={self.n_context} and a query that is not among them; the largest has "
                f"{int(self._splits[draw.split].size.max())}. One cell in {_VALIDATION_ONE_IN} of "
                "a training condition is kept for validation. Make the task with a smaller "
                "n_context, or with more cells."
            )
        condition = drawn[draw.integers(len(drawn), batch)]
        return {"condition": condition, "targets": self._cells.on(draw.device).targeted[condition]}

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Float[Tensor, "batch n 2 genes"], Float[Tensor, "batch n genes"]]:
        places = self._choose_cells(latents["condition"], n_context, n_query, draw)
        y = self._cells.on(draw.device).read(places)
        chosen = draw.uniform(y.shape).topk(len(self.genes) // 2, sorted=False).indices
        mask = torch.zeros_like(y).scatter_(-1, chosen, 1.0)
        return torch.stack([y.masked_fill(mask > 0, 0.0), mask], dim=-2), y

    def scored_outputs(self, episodes: fl.Episodes) -> Bool[Tensor, "batch n_items genes"]:
        return torch.cat([x[:, :, 1] > 0.5 for x in (episodes.x_context, episodes.x_query)], dim=1)

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query genes"] | None:
        """Each gene's mean over the context. It ignores the query's visible genes."""
        if episodes.n_context == 0:
            return None
        return episodes.y_context.mean(1, keepdim=True).repeat(1, episodes.n_query, 1)

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query genes"]:
        """A linear prediction from the query's visible genes, fitted on training cells."""
        if self._gaussian is None:
            self._gaussian = LowRankGaussian(self._typical_training_cells())
        values, mask = episodes.x_query.unbind(2)
        return self._gaussian.impute(values, mask > 0.5)

    def draw_episode(self, episode: fl.Episodes, ax: Axes) -> None:
        """The context's cells and the first query, in the genes that vary most among them."""
        spread = episode.y[0].var(0, correction=0)
        shown = spread.topk(min(_GENES_PLOTTED, len(spread))).indices.sort().values
        context, query = episode.y_context[0][:, shown], episode.y_query[0, 0, shown]
        masked, places = episode.x_query[0, 0, 1, shown] > 0.5, torch.arange(len(shown))
        if episode.n_context:
            offsets = torch.linspace(-0.25, 0.25, episode.n_context)[:, None]
            ax.scatter(places + offsets, context, s=5, color="0.7", lw=0, label="context")
            ax.hlines(context.mean(0), places - 0.4, places + 0.4, "black", label="context mean")
        for rows, colour, marker, label in (
            (~masked, "#0072B2", "o", "query, visible"),
            (masked, "#D55E00", "X", "query, masked"),
        ):
            ax.scatter(places[rows], query[rows], s=36, color=colour, marker=marker, label=label)
        names = [self.genes[gene] for gene in shown.tolist()]
        ax.set_xticks(places.tolist(), names, rotation=90, fontsize="small", parse_math=False)
        ax.set(ylabel="log expression", xlim=(-0.7, len(shown) - 0.3))
        if "condition" in episode.latents:
            name = self.conditions[int(episode.latents["condition"][0])]
            ax.set_title(name, loc="left", pad=22, parse_math=False)
        ax.legend(
            frameon=False, ncols=4, fontsize="small", loc="lower left", bbox_to_anchor=(-0.02, 0.98)
        )

    def _choose_cells(
        self, condition: Int[Tensor, " batch"], n_context: int, n_query: int, draw: fl.Draw
    ) -> Int[Tensor, "batch n"]:
        """Distinct context cells, then queries, which repeat only when no other cell is left."""
        on_host = self._splits[draw.split]
        sizes = on_host.size[on_host.drawn]
        if n_context >= int(sizes.min()):
            raise ValueError(
                f"{n_context} context cells and a query need {n_context + 1} cells, but a "
                f"condition of the {draw.split} split has only {int(sizes.min())}. Use "
                f"task.replace(n_context={n_context}), which leaves such conditions out."
            )
        split, rows = on_host.on(draw.device), condition[:, None]
        start, size, fresh = split.start[rows], split.size[rows], split.fresh[rows]
        places = torch.arange(int(sizes.max()), device=draw.device)
        # Fresh cells sort first, so that the queries get them before the context does.
        keys = draw.uniform(len(condition), len(places)).add_(places >= fresh, alpha=2)
        keys.masked_fill_(places >= size, torch.inf)
        shuffled = keys.topk(min(n_context + n_query, len(places)), largest=False).indices
        n_distinct = torch.minimum(size - n_context, fresh).clamp(max=n_query)
        queries = torch.arange(n_query, device=draw.device) % n_distinct
        context = torch.arange(n_context, device=draw.device) + n_distinct
        return start + shuffled.gather(1, torch.cat([context, queries], dim=1))

    def _typical_training_cells(self) -> Float[Tensor, "n genes"]:
        """Cells with the conditions equally likely, as in episodes."""
        draw = fl.Draw(torch.Generator().manual_seed(0), "train")
        n_cells = min(2**17, 2**25 // len(self.genes))
        condition, split = self.sample_latents(n_cells, draw)["condition"], self._splits["train"]
        places = split.start[condition] + draw.integers(2**62, n_cells) % split.size[condition]
        return torch.cat([self._cells.read(part) for part in places.split(1024)])


class LowRankGaussian:
    """Probabilistic PCA with each column's own variance. Up to 33 columns, nothing is lost."""

    def __init__(self, rows: Float[Tensor, "n d"]) -> None:
        from sklearn.utils.extmath import randomized_svd  # slow to import

        mean, rank = rows.mean(0), min(_RANK, rows.shape[1] - 1)
        scaled = (rows - mean) / len(rows) ** 0.5
        _, singular, axes = randomized_svd(scaled.numpy(), rank, random_state=0)
        strengths = torch.from_numpy(singular).double() ** 2
        variances = scaled.square().sum(0).double()
        rest = (variances.sum() - strengths.sum()) / (rows.shape[1] - rank)
        loadings = torch.from_numpy(axes).double().T * (strengths - rest).clamp(min=0).sqrt()
        floor = 1e-4 * float(variances.mean()) + 1e-12
        self.mean, self.loadings = mean.double(), loadings
        self.noise = (variances - loadings.square().sum(1)).clamp(min=floor)

    def impute(
        self, values: Float[Tensor, "*lead d"], masked: Bool[Tensor, "*lead d"]
    ) -> Float[Tensor, "*lead d"]:
        """The conditional mean of the masked values, beside the visible ones."""
        mean, loadings, noise = self.mean, self.loadings, self.noise
        rank, weights = loadings.shape[1], ~masked.cpu() / noise
        outer = (loadings[:, :, None] * loadings[:, None, :]).flatten(1)
        precision = (weights @ outer).unflatten(-1, (rank, rank)) + noise.new_ones(rank).diag()
        evidence = (weights * (values.cpu() - mean)) @ loadings
        scores = torch.linalg.solve(precision, evidence[..., None])[..., 0]
        return torch.where(masked, (mean + scores @ loadings.T).to(values), values)
