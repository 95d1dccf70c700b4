"""DAS for users who have activations and no task."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from factorlens.analysis.das.das import Search, as_ranks
from factorlens.analysis.das.fitting import Outputs, Pairs, fit_swap
from factorlens.analysis.das.subspace import DASResult, Subspace
from factorlens.analysis.engine.hooks import evaluating, frozen
from factorlens.analysis.engine.labels import as_tensor, number_groups, split_groups
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome
from factorlens.analysis.engine.result import Controls
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.analysis.engine.scan import choose_controls
from factorlens.core.batch import Rows
from factorlens.core.checks import check_finite
from factorlens.core.definition import TrainingSettings
from factorlens.core.episodes import sent
from factorlens.core.randomness import users_defaults, usual_defaults
from factorlens.core.variables import Categorical, Continuous, Variable

_LARGEST_JITTER = 1e-3  # a GPU's sums need not repeat exactly


@torch.inference_mode(False)
@usual_defaults()
def das_tensors(
    readout: Callable[..., Float[Tensor, "batch ..."]],
    base: Float[Tensor, "n *positions d"],
    source: Float[Tensor, "n *positions d"],
    targets: Shaped[Tensor, "n ..."],
    *,
    rank: int | Iterable[int] | str,
    inputs: Shaped[Tensor, "n ..."] | Sequence[Shaped[Tensor, "n ..."]] = (),
    ceiling: Float[Tensor, "n ..."] | None = None,
    groups: Any = None,
    steps: int = 200,
    batch_size: int = 64,
    lr: float = 0.02,
    metric: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> DASResult:
    """Run DAS on activations that you collected yourself. Other options are `das`'s.

    60% of the groups are for fitting, 20% for validation and 20% for the score.

    Args:
        readout: The rest of the model, differentiable and deterministic. It is called as
            `readout(activations, *inputs)` on some rows, and returns values in the targets'
            shape, or logits on an extra last axis.
        base: The activations to intervene on.
        source: The activations that the subspace's part comes from.
        targets: The counterfactual answers: floats, or integer class labels.
        rank: The subspace's dimension, a list to sweep, or `"boundless"`.
        inputs: Whatever else the readout needs for each row, such as the base's tokens.
        ceiling: The model's outputs on true counterfactual inputs. `.effect` needs them.
        groups: A label for each row. No group is split across parts.
        controls: `False`, or some of `"null"` and `"random_subspace"`.
    """
    base, source = as_tensor("base", base), as_tensor("source", source)
    targets = as_tensor("targets", targets).cpu()
    inputs = [
        as_tensor("Each of inputs", each).to(torch.as_tensor(each).dtype)  # a mask stays one
        for each in (inputs if isinstance(inputs, list | tuple) else [inputs])
    ]
    if base.ndim < 2 or source.shape != base.shape:
        raise ValueError(
            "base and source must have one shape, [n, d] or [n, positions, d]; got "
            f"{list(base.shape)} and {list(source.shape)}."
        )
    for name, values in (("targets", targets), *(("Each of inputs", each) for each in inputs)):
        if len(values) != len(base):
            raise ValueError(
                f"{name} needs a row for each of {len(base)} pairs, got {len(values)}."
            )
    check_finite("base", base)
    check_finite("source", source)

    modules = _modules_of(readout)
    weights = readout.parameters() if isinstance(readout, nn.Module) else iter(())
    given = next(weights, base)  # activations are often cached in less precision than it has
    precise = torch.promote_types(base.dtype, torch.float32)

    def run(activations: Float[Tensor, "batch ... d"], rows: Rows) -> Outputs:
        own = [each[sent(rows, each.device)] for each in inputs]
        with evaluating(modules), frozen(modules), users_defaults():
            outputs = readout(activations.to(given), *own)
        return outputs.to(activations.device, precise)

    with torch.no_grad():
        batches = torch.arange(len(base)).split(BATCH_SIZE)
        unchanged = torch.cat([run(base[rows], rows).cpu() for rows in batches])
        again, first = run(base[batches[0]], batches[0]).cpu(), unchanged[batches[0]]
        if (again - first).norm() > _LARGEST_JITTER * first.norm():
            raise ValueError(
                "The readout gives other outputs each time that it is called. If it has dropout, "
                "call .eval() on the model first."
            )
    variable = _output_variable(unchanged, targets)
    group_of = number_groups(groups, len(base))

    def pairs_of(part: Rows) -> Pairs:
        unchanged_scores = variable.score(_flat(unchanged[part]), targets[part])

        def outcome(outputs: Outputs) -> Outcome:
            scores = variable.score(_flat(outputs), targets[part])
            return Outcome(
                variable, _flat(outputs), targets[part], scores, group_of[part], unchanged_scores
            )

        def loss(outputs: Outputs, rows: Rows) -> Float[Tensor, ""]:
            return variable.loss(_flat(outputs), sent(targets[part[rows]], outputs.device)).mean()

        return Pairs(
            base[part].cpu().to(precise),
            source[part].cpu().to(precise),
            run=lambda activations, rows: run(activations, part[rows]),
            loss=loss,
            outcome=outcome,
            device=given.device,
        )

    parts = split_groups(group_of, seed)
    pairs, outcomes = parts.map(pairs_of), {}
    if ceiling is not None:
        ceiling = as_tensor("ceiling", ceiling).cpu().float()
        if ceiling.shape != unchanged.shape:
            raise ValueError(
                f"ceiling has shape {list(ceiling.shape)}, but the readout's outputs have "
                f"{list(unchanged.shape)}."
            )
        check_finite("ceiling", ceiling)
        outcomes["ceiling"] = pairs.test.outcome(ceiling[parts.test])
    settings = TrainingSettings(steps=steps, batch_size=batch_size, lr=lr)
    fit = partial(fit_swap, settings=settings, seed=seed)
    search = Search(fit, Metric.of("das", variable, metric), Metric.of("das", variable), seed)
    chosen = choose_controls(controls, ("null", "random_subspace"))
    tried = [search.try_rank(pairs, each) for each in as_ranks(rank, base.shape[-1])]
    best = search.best(tried)
    outcomes |= {n: search.control(n, pairs, best.swap) for n in (*chosen, "no_intervention")}
    rows = search.rows(tried, best, outcomes)
    found = Subspace(basis=best.swap.basis, reader=best.swap.reader)
    return DASResult._of_tensors("das", search.metric.name, base, seed, rows, _subspaces=(found,))


def _modules_of(readout: Callable[..., Any]) -> list[nn.Module]:
    """Those that it is, is a method of, or names, since their dropout has to be off."""
    while isinstance(readout, partial):
        readout = readout.func
    reached = [readout, getattr(readout, "__self__", None)]
    if inspect.isfunction(readout):
        named = inspect.getclosurevars(readout)
        reached += [*named.nonlocals.values(), *named.globals.values()]
    return [part for each in reached if isinstance(each, nn.Module) for part in each.modules()]


def _flat(outputs: Outputs) -> Float[Tensor, "batch width"]:
    return outputs.reshape(len(outputs), -1)


def _output_variable(outputs: Outputs, targets: Shaped[Tensor, "n ..."]) -> Variable:
    regression = targets.is_floating_point()
    if targets.shape != (outputs.shape if regression else outputs.shape[:-1]):
        raise ValueError(
            f"The readout's outputs have shape {list(outputs.shape)}, and targets "
            f"{list(targets.shape)}. Float targets need the same shape, and integer labels need "
            "logits on an extra last axis."
        )
    check_finite("The readout's output", outputs)
    shape = targets.shape[1:]
    variable = Continuous(shape) if regression else Categorical(outputs.shape[-1], shape)
    variable.check_values("targets", targets)
    return variable
