"""Masked gene expression under CRISPR perturbations, from Mittal et al."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import factorlens as fl

from .._support.held_data import HoldsData
from .._support.options import check_choice, check_count, longest_context
from .conditions import Conditions
from .imputation import LowRankGaussian
from .reading import Choices, Relabel, read_cells
from .table import TableOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_VALIDATION_ONE_IN = 5
_GENES_PLOTTED = 24


class _Split(NamedTuple):
    """A condition has `size` cells from `start` in `order`. The first `fresh` may be queries."""

    drawn: Int[Tensor, " n_drawn"]  # the conditions that have enough cells
    start: Int[Tensor, " conditions"]
    size: Int[Tensor, " conditions"]
    fresh: Int[Tensor, " conditions"]


class _Tables(NamedTuple):
    order: Int[Tensor, " cells"]
    row_starts: Int[Tensor, " cells_and_end"]
    columns: Int[Tensor, " stored"]
    values: Float[Tensor, " stored"]
    targets: Int[Tensor, "conditions n_targets"]
    splits: dict[str, _Split]


class GeneExpression(HoldsData):
    """Given cells under one perturbation, predict the masked half of another such cell's genes.

    `x[..., 0, :]` is a cell's log expression with zeros for the masked genes, `x[..., 1, :]` is 1
    where a gene is masked, and y is the whole cell. Only masked genes count in losses and scores.
    The latent `condition` indexes `conditions`, and `targets` marks which of `targets` it has.

    Args:
        data: The path of an .h5ad file or a delimited table, an AnnData object, or a download:
            `"cpa"` (the paper's), `"gears"`, `"scperturb"` or the small `"causalhg"`.
        n_genes: The most genes to keep: those that vary most over the training conditions.
        n_context: The context length, or the shortest and the longest.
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
    """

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
        if not (relabel is None or isinstance(relabel, Mapping) or callable(relabel)):
            raise TypeError(f"relabel must be a dict or a function of the label, got {relabel!r}.")
        table = TableOptions(_as_list(not_genes), _as_list(also_genes), decimal)
        choices = Choices(n_genes, held_out, split_seed, scale, control, relabel)
        held, found = read_cells(data, column, table, choices, fingerprint)
        self._conditions, self._is_held_out, self._expression, relabel = found
        self.n_context, self._digest = n_context, found.digest()
        self._as_read = {
            "data": held,
            "fingerprint": found.fingerprint(),
            "relabel": relabel or None,
        }
        self._as_read |= table._asdict()

        self._splits = _make_splits(found.conditions, found.is_held_out, longest + 1)
        self._widest_row = int(np.diff(self._expression.row_starts).max())
        self._tables_by_device: dict[torch.device, _Tables] = {}
        self._gaussian: LowRankGaussian | None = None
        self._warn_of_small_conditions(longest)
        mean, std = self._expression.mean, self._expression.std
        self.x = fl.Continuous((2, len(self.genes)), mean=mean, std=std)
        self.y = fl.Continuous(len(self.genes), mean=mean, std=std)
        self.latents = {
            "condition": fl.Categorical(len(self.conditions)),
            "targets": fl.Categorical(2, shape=len(self.targets)),
        }

    @property
    def genes(self) -> tuple[str, ...]:
        """The names of y's components."""
        return self._expression.genes

    @property
    def conditions(self) -> tuple[str, ...]:
        """Every condition, as `"control"`, `"A"` or `"A+B"`."""
        return self._conditions.names

    @property
    def training_conditions(self) -> tuple[str, ...]:
        """The conditions of the `train` and `validation` splits."""
        return tuple(np.array(self.conditions)[~self._is_held_out].tolist())

    @property
    def held_out_conditions(self) -> tuple[str, ...]:
        """The conditions of the `test` and `ood` splits."""
        return tuple(np.array(self.conditions)[self._is_held_out].tolist())

    @property
    def targets(self) -> tuple[str, ...]:
        """The genes that some condition perturbs. They need not be among `genes`."""
        names = {name for targets in self._conditions.targets for name in targets}
        return tuple(sorted(names, key=str.casefold))

    def replace(self, **options: Any) -> Self:
        held = self._as_read["data"]
        reading = {"column", *TableOptions._fields, *(() if held.is_saved else Choices._fields)}
        changed = [
            name for name in reading & options.keys() if options[name] != self._options.get(name)
        ]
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
            again = super().replace(data=source, fingerprint=self._as_read["fingerprint"])
        except (OSError, ValueError):
            return False
        return again._digest == self._digest

    def _data_digest(self) -> str:
        return self._digest

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        tables = self._tables(draw.device)
        drawn = tables.splits[draw.split].drawn
        if len(drawn) == 0:
            raise ValueError(
                f"No condition of the {draw.split} split has enough cells for "
                f"n_context={self.n_context} and a query that is not among them; the largest has "
                f"{int(self._splits[draw.split].size.max())}. One cell in {_VALIDATION_ONE_IN} of "
                "a training condition is kept for validation. Make the task with a smaller "
                "n_context, or with more cells."
            )
        condition = drawn[draw.integers(len(drawn), batch)]
        return {"condition": condition, "targets": tables.targets[condition]}

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Float[Tensor, "batch n 2 genes"], Float[Tensor, "batch n genes"]]:
        y = self._read_cells(self._choose_cells(latents["condition"], n_context, n_query, draw))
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
            self._gaussian = LowRankGaussian.fit(self._typical_training_cells())
        values, mask = episodes.x_query.unbind(2)
        return self._gaussian.impute(values, mask > 0.5)

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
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
        names = [_literal(self.genes[gene]) for gene in shown.tolist()]
        ax.set_xticks(places.tolist(), names, rotation=90, fontsize="small")
        ax.set(ylabel="log expression", xlim=(-0.7, len(shown) - 0.3))
        if "condition" in episode.latents:
            name = self.conditions[int(episode.latents["condition"][0])]
            ax.set_title(_literal(name), loc="left", pad=22)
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
        tables = self._tables(draw.device)
        start, size, fresh = (each[condition, None] for each in tables.splits[draw.split][1:])
        places = torch.arange(int(sizes.max()), device=draw.device)
        # Fresh cells sort first, so that the queries get them before the context does.
        keys = draw.uniform(len(condition), len(places)).add_(places >= fresh, alpha=2)
        keys.masked_fill_(places >= size, torch.inf)
        shuffled = keys.topk(min(n_context + n_query, len(places)), largest=False).indices
        n_distinct = torch.minimum(size - n_context, fresh).clamp(max=n_query)
        queries = torch.arange(n_query, device=draw.device) % n_distinct
        context = torch.arange(n_context, device=draw.device) + n_distinct
        return tables.order[start + shuffled.gather(1, torch.cat([context, queries], dim=1))]

    def _read_cells(self, cells: Int[Tensor, "*lead"]) -> Float[Tensor, "*lead genes"]:
        """Rows of the sparse matrix. Reading a fixed width keeps the host from waiting."""
        tables = self._tables(cells.device)
        stored = tables.row_starts[cells, None] + torch.arange(
            self._widest_row, device=cells.device
        )
        is_beyond = stored >= tables.row_starts[cells + 1, None]
        values = tables.values[stored.masked_fill_(is_beyond, 0)].masked_fill_(is_beyond, 0.0)
        rows = values.new_zeros(*cells.shape, len(self.genes))
        return rows.scatter_add_(-1, tables.columns[stored].long(), values)

    def _typical_training_cells(self) -> Float[Tensor, "n genes"]:
        """Cells with the conditions equally likely, as in episodes."""
        draw = fl.Draw(torch.Generator().manual_seed(0), "train")
        n_cells = min(2**17, 2**25 // len(self.genes))
        condition, split = self.sample_latents(n_cells, draw)["condition"], self._splits["train"]
        places = split.start[condition] + draw.integers(2**62, n_cells) % split.size[condition]
        cells = self._tables(draw.device).order[places]
        return torch.cat([self._read_cells(part) for part in cells.split(1024)])

    def _tables(self, device: torch.device) -> _Tables:
        if device not in self._tables_by_device:
            data, of_cell = self._expression, self._conditions.of_cell
            order = data.shuffled[np.argsort(of_cell[data.shuffled], kind="stable")]
            names = np.array(self.targets)
            targets = np.stack([np.isin(names, each) for each in self._conditions.targets])
            arrays = (order, data.row_starts, data.columns, data.values, targets.astype(np.int64))
            with torch.inference_mode(False):
                splits = {
                    name: _Split(*(each.to(device) for each in split))
                    for name, split in self._splits.items()
                }
                tensors = [torch.from_numpy(array).to(device) for array in arrays]
            self._tables_by_device[device] = _Tables._make([*tensors, splits])
        return self._tables_by_device[device]

    def _warn_of_small_conditions(self, n_context: int) -> None:
        drawn = {*self._splits["train"].drawn.tolist(), *self._splits["test"].drawn.tolist()}
        if small := [name for index, name in enumerate(self.conditions) if index not in drawn]:
            warnings.warn(
                f"{len(small)} of {len(self.conditions)} conditions, such as {small[:5]}, have too "
                f"few cells for {n_context} context cells and a query, and are never drawn. A "
                "smaller n_context keeps more of them.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        # The tables would double the size of a pickle, and may be on a device that others lack.
        return {**vars(self), "_tables_by_device": {}}


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _make_splits(
    conditions: Conditions, is_held_out: Bool[np.ndarray, " conditions"], n_needed: int
) -> dict[str, _Split]:
    # Cells with no label sort first, and belong to no condition.
    counts = torch.from_numpy(np.bincount(conditions.of_cell + 1))
    start, size, held_out = counts.cumsum(0)[:-1], counts[1:], torch.from_numpy(is_held_out)
    reserved = size // _VALIDATION_ONE_IN
    training = (size - reserved) * ~held_out
    is_trained = training >= n_needed

    def split(is_drawn: Bool[Tensor, " conditions"], *cells: Int[Tensor, " conditions"]) -> _Split:
        return _Split(is_drawn.nonzero()[:, 0], *cells)

    test = split(held_out & (size >= n_needed), start, size * held_out, size)
    return {
        "train": split(is_trained, start + reserved, training, training),
        "validation": split(is_trained & (reserved > 0), start, size * ~held_out, reserved),
        "test": test,
        "ood": test,
    }


def _literal(name: str) -> str:
    return name.replace("$", r"\$")
