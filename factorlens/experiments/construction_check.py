"""Does a constructed model compute what its algorithm says, layer by layer?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes, length_range
from factorlens.core.randomness import derive_seed, usual_defaults
from factorlens.core.task import Task, check_task
from factorlens.models.native.constructed import ConstructedModel
from factorlens.models.native.tokens import N_FLAGS
from factorlens.report.plots import plot_lines
from factorlens.report.text import ShownAsTable

_BATCH_SIZE = 64
_MEASURES = {"accuracy": "Accuracy", "factor": "Hidden factor identified"}
# The layer, the hook and the slice of each step, with the tokens at which it matters.
_STEPS = (
    (0, "hook_resid_post", "copied_factors", "y"),
    (1, "hook_resid_mid", "difference", "y"),
    (1, "hook_resid_post", "mismatch", "y"),
    (2, "hook_resid_mid", "factor_votes", "x"),
    (2, "hook_resid_mid", "total_mismatch", "x"),
    (2, "hook_resid_post", "survives", "x"),
    (2, "hook_resid_post", "votes", "x"),
)


@dataclass(frozen=True, eq=False, repr=False)
class ConstructionCheck(ShownAsTable):
    """The result of `check_construction`. It is true if the check passed.

    Attributes:
        steps: A row for each intermediate value, with its `layer`, `hook` and `slice`, the number
            of episodes in which it is `wrong`, and whether it `passed`. The last is the output.
        curves: A row for each number of examples seen. `accuracy` and `factor` are the model's:
            how often it names the label, and the hidden factor, with ties broken at random. Beside
            each stand the `_bayes` optimum and the paper's `_formula`, which needs equal sizes.
        factors_read: The share of item factors that the model reads rightly. Only a `reader` errs.
        n_episodes: The number of episodes behind all of these.
    """

    steps: pd.DataFrame
    curves: pd.DataFrame
    factors_read: float
    n_episodes: int

    @property
    def passed(self) -> bool:
        """Whether every step agrees with the algorithm in every episode."""
        return bool(self.steps["passed"].all())

    @property
    def failed_layer(self) -> int | None:
        """The first layer that departs from the algorithm. The output counts as the last's."""
        failed = self.steps["layer"][~self.steps["passed"]]
        return int(failed.iloc[0]) if len(failed) else None

    def plot(self, ax: Axes | None = None, *, measure: str = "accuracy") -> Axes:
        """`"accuracy"` or `"factor"` by examples seen, with the formula and the optimum."""
        check_name("measure", measure, _MEASURES)
        names = {"Bayes optimum": f"{measure}_bayes", "the paper's formula": f"{measure}_formula"}
        guides = {n: self.curves[c] for n, c in names.items() if self.curves[c].notna().any()}
        lines = {"constructed": [self.curves[measure]]}
        return plot_lines(lines, "Examples seen", _MEASURES[measure], guides=guides, ax=ax)

    def __bool__(self) -> bool:
        return self.passed

    def _headline(self) -> str:
        if self.passed:
            return f"Passed: every layer follows the algorithm in all {self.n_episodes} episodes"
        first = self.steps[~self.steps["passed"]].iloc[0]
        return (
            f"FAILED at layer {first['layer']}: {first['slice']} at {first['hook']} is wrong in "
            f"{first['wrong']} of {self.n_episodes} episodes"
        )

    def _readable(self) -> pd.DataFrame:
        longest = self.curves.index[-1]
        shown = sorted({n for n in (1, 3, 5, 10, 20, 40) if n < longest} | {longest})
        table = self.curves.loc[shown].dropna(axis=1, how="all").T.map("{:.3f}".format)
        return table.rename_axis(index="examples seen", columns=None).reset_index()


@usual_defaults()
def check_construction(
    model: ConstructedModel,
    task: Task,
    *,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 1024,
    seed: int = 0,
) -> ConstructionCheck:
    """Compare each layer of a constructed model with the algorithm, and measure its curves.

    Your hooks stay in force, so an ablation shows up as a failure at its layer. With a `reader`,
    the algorithm gets the factors as they were read, and the curves show what misreading costs.

    Args:
        model: From `make_model("constructed", task)`.
        task: The task.
        split: The episodes to check on.
        n_context: The context length. By default the task's longest.
        n_episodes: The number of episodes.
        seed: Fixes the episodes.
    """
    if not isinstance(model, ConstructedModel):
        raise TypeError(
            f"check_construction needs make_model('constructed', task), got {type(model).__name__}."
        )
    model._check_latents(check_task(task))
    length = length_range(task.n_context if n_context is None else n_context).longest
    check_count("n_context", length, at_least=2)  # a mismatch takes two examples
    episodes = task.sample(
        n_episodes, n_context=length, split=split, seed=derive_seed(seed, "construction")
    )
    parts = [_measure(model, batch) for batch in episodes.batches(_BATCH_SIZE)]
    found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    rows = [(layer, f"blocks.{layer}.{hook}", name) for layer, hook, name, _ in _STEPS]
    steps = pd.DataFrame([*rows, (2, "the output", "output")], columns=["layer", "hook", "slice"])
    steps["wrong"] = [int(found[name].sum()) for name in steps["slice"]]
    steps["passed"] = steps["wrong"] == 0
    sizes = [variable.width for variable in task.factors.values()]
    guides = {"bayes": _bayes_curves(task, episodes), "formula": printed_formulas(sizes, length)}
    columns: dict[str, pd.Series[float] | None] = {}
    for name in _MEASURES:
        columns[name] = pd.Series(found[name].mean(0).numpy())
        columns |= {f"{name}_{guide}": each.get(name) for guide, each in guides.items()}
    curves = pd.DataFrame(columns, dtype="float64").rename_axis("n_context")
    return ConstructionCheck(steps, curves, float(found["read"].mean()), n_episodes)


@torch.no_grad()
def _measure(model: ConstructedModel, episodes: Episodes) -> dict[str, Float[Tensor, "batch ..."]]:
    """For each episode, which steps are wrong and what the model scores."""
    tokens, names = model.to_tokens(episodes), [f"blocks.{step[0]}.{step[1]}" for step in _STEPS]
    votes, seen = model.run_with_cache(tokens, names_filter=names)
    sizes = [variable.width for variable in model.task.factors.values()]
    told = tokens[:, N_FLAGS : N_FLAGS + sum(sizes), ::2].mT.cpu()
    values = torch.stack([part.argmax(-1) for part in told.split(sizes, dim=-1)], dim=-1)
    expected = _run_algorithm(values, episodes.y_context, sizes, votes.shape[-1])
    got = {
        name: seen[f"blocks.{layer}.{hook}"][:, int(role == "y") :: 2, model.slices[name]]
        for layer, hook, name, role in _STEPS
    }
    got = {name: each.cpu().double() for name, each in (got | {"output": votes}).items()}
    found = {}
    for name, each in got.items():
        if name == "difference":
            each = each.unflatten(-1, (len(sizes), -1)).abs().sum(-1)
        if name in ("difference", "mismatch", "total_mismatch"):
            each = each.sign()  # their size depends on the position code
        found[name] = (each != expected[name]).flatten(1).any(-1)
    truth = torch.stack([episodes.factors[name] for name in model.task.factors], dim=-1)
    hidden = episodes.latents.get("factor", torch.zeros(len(episodes), dtype=torch.long))
    return found | {
        "accuracy": _share_of_best(got["output"], episodes.y),
        "factor": _share_of_best(got["survives"], hidden[:, None].expand(episodes.y.shape)),
        "read": (values == truth).double().mean((1, 2)),
    }


def _share_of_best(scores: Float[Tensor, "*lead k"], right: Tensor) -> Float[Tensor, "*lead"]:
    """The chance of the right answer when ties are broken at random."""
    is_best = torch.isclose(scores, scores.amax(-1, keepdim=True))
    return is_best.gather(-1, right[..., None])[..., 0].double() / is_best.sum(-1).clamp(min=1)


def _bayes_curves(task: Task, episodes: Episodes) -> dict[str, "pd.Series[float]"]:
    """The optimum on the same episodes, with each example in turn as the query."""
    x, y = episodes.x, episodes.y
    curves: dict[str, dict[int, float]] = {"accuracy": {}, "factor": {}}
    for n in range(episodes.n_context + 1):
        factors = {name: values[:, : n + 1] for name, values in episodes.factors.items()}
        parts = (x[:, :n], y[:, :n], x[:, n : n + 1], y[:, n : n + 1])
        cut = Episodes(*parts, episodes.latents, factors, episodes.extras)
        if (answers := task.reference(cut)) is not None:
            curves["accuracy"][n] = float(_share_of_best(answers, cut.y_query).mean())
        if (posterior := task.posterior(cut).get("factor")) is not None:
            curves["factor"][n] = float(_share_of_best(posterior, cut.latents["factor"]).mean())
    return {name: pd.Series(curve, dtype="float64") for name, curve in curves.items()}


def _run_algorithm(
    values: Int[Tensor, "batch n_context+1 n_factors"],
    labels: Int[Tensor, "batch n_context"],
    factor_sizes: Sequence[int],
    n_labels: int,
) -> dict[str, Float[Tensor, "batch item ..."]]:
    """Fu et al.'s Proposition 5.3, without a transformer: what each of `_STEPS` should hold."""
    n = labels.shape[1]
    earlier = torch.ones(n + 1, n, dtype=torch.bool).tril(-1)[..., None]
    same_value = values[:, :, None] == values[:, None, :n]
    same_label = (labels[:, :, None] == labels[:, None])[..., None]
    mismatch = ((same_value[:, :n] != same_label) & earlier[:n]).any(2).double()
    total = F.pad(mismatch.cummax(1).values, (0, 0, 1, 0))
    matches, one_hots = (same_value & earlier).double(), F.one_hot(labels, n_labels).double()
    factor_votes = torch.einsum("bief,bel->bifl", matches, one_hots)
    votes = (factor_votes * (1 - total)[..., None]).sum(2)
    copied = [F.one_hot(values[:, :n, f], size) for f, size in enumerate(factor_sizes)]
    return {
        "copied_factors": torch.cat(copied, dim=-1),
        **dict.fromkeys(("difference", "mismatch"), mismatch),  # it contradicts an earlier example
        "factor_votes": factor_votes.flatten(2),
        "total_mismatch": total,  # there has been any before this item
        "survives": 1 - total,
        **dict.fromkeys(("votes", "output"), votes),
    }


def printed_formulas(factor_sizes: Sequence[int], n_context: int) -> dict[str, "pd.Series[float]"]:
    """The paper's srs, and its cls plus chance, by examples seen. They assume equal sizes."""
    if len(set(factor_sizes)) > 1:
        return {}
    n_factors, v = len(factor_sizes), factor_sizes[0]
    tied = np.arange(2, n_factors + 1)
    missed = []
    for i in range(n_context + 1):
        j = np.arange(i + 1)
        pattern = ((v - 1) / v) ** (i - j) * (1 / v) ** j
        wrong = stats.binom.pmf(tied, n_factors, pattern[:, None]) @ ((tied - 1) / tied)
        missed.append(stats.binom.pmf(j, i, 1 / v) @ (wrong / np.maximum(pattern, 1e-300)))
    identified = 1 - np.cumprod(missed)
    seen_before = 1 - ((v - 1) / v) ** (np.arange(n_context + 1) - 1.0)
    accuracy = (v - 1) / v * seen_before * identified + 1 / v
    accuracy[0] = np.nan  # the formula starts at one example
    return {"factor": pd.Series(identified), "accuracy": pd.Series(accuracy)}
