"""What probes of token sequences need: beliefs as labels, and telling prefixes apart."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.passes import BATCH_SIZE, Vectors
from factorlens.analysis.plan import FEWEST_GROUPS, ThreeWaySplit
from factorlens.analysis.readouts.principal_axes import MatrixView
from factorlens.analysis.readouts.readout import Readout, Samples
from factorlens.analysis.samples.splitting import hold_out_items, is_test_item, share_items
from factorlens.core.batch import NO_ITEM
from factorlens.core.checks import check_finite
from factorlens.core.episodes import Episodes
from factorlens.core.sequences.task import BELIEF, SequenceTask
from factorlens.core.task.base import Task
from factorlens.core.variables import Continuous

Ids = Int[Tensor, " n"]

_MOST_NUMBERS_DRAWN = 2**15


def beliefs_of(task: Task, episodes: Episodes) -> Float[Tensor, "batch pos ..."] | None:
    if not isinstance(task, SequenceTask) or (beliefs := task.beliefs(episodes.x)) is None:
        return None
    what = f"The result of {type(task).__name__}.beliefs"
    Continuous(beliefs.shape[2:]).check_shape(what, beliefs, episodes.x.shape)
    check_finite(what, beliefs)
    return beliefs.float()


def belief_variable(task: Task, target: object) -> Continuous | None:
    """If the target names a sequence's belief, or a component of it."""
    if not isinstance(task, SequenceTask) or str(target).partition("[")[0] != BELIEF:
        return None
    beliefs = beliefs_of(task, task.sample(1, n_context=1, seed=0))
    return None if beliefs is None else Continuous(beliefs.shape[2:])


def next_token_features(task: Task, episodes: Episodes, items: Int[Tensor, " k"]) -> Vectors:
    assert isinstance(task, SequenceTask)
    return torch.cat([task.predictive(each)[:, items] for each in episodes.x.split(BATCH_SIZE)])


def belief_picture(
    exact: Float[Tensor, "n ..."], readout: Readout, features: MatrixView
) -> Float[Tensor, "exact_and_decoded n ..."]:
    decoded = readout.read_rows(features, exact.dtype).reshape(exact.shape)
    return torch.stack([exact, decoded])[
        :, : max(64, _MOST_NUMBERS_DRAWN // exact[0].numel())
    ].clone()


def check_holding_out(task: Task, hold_out_prefixes: bool | None) -> None:
    if not isinstance(hold_out_prefixes, bool | None):
        raise TypeError(
            f"hold_out_prefixes must be True, False or None, got {hold_out_prefixes!r}."
        )
    if hold_out_prefixes and not isinstance(task, SequenceTask):
        raise ValueError(
            f"{type(task).__name__} is no sequence task, so it has no prefixes. Leave "
            "hold_out_prefixes out."
        )


def prefix_ids(episodes: Episodes, items: Int[Tensor, " k"]) -> Ids:
    """For each sample, a hash of the tokens up to its own. With no item, it may have seen all."""
    tokens = episodes.x.long() + 1
    multipliers = np.random.RandomState(0).randint(2**62, size=tokens.shape[1], dtype=np.int64)
    hashes = (tokens * torch.from_numpy(multipliers)).cumsum(1)
    return hashes[:, items.where(items != NO_ITEM, tokens.shape[1] - 1)].flatten()


def warn_of_shared_prefixes(
    episodes: ThreeWaySplit[Episodes], items_of_sites: Iterable[Int[Tensor, " k"]]
) -> None:
    share = max(
        float(
            torch.isin(*(prefix_ids(e, items) for e in (episodes.test, episodes.fit)))
            .double()
            .mean()
        )
        for items in items_of_sites
    )
    if share:
        warnings.warn(
            f"{100 * share:.3g}% of the scored samples have a prefix that the probe was fitted "
            "on, and so the very same activations, which it may have memorised. Pass "
            "hold_out_prefixes=True to score on other prefixes only, or False to accept this.",
            stacklevel=6,
        )


def unseen_prefixes(
    ids: ThreeWaySplit[Ids], episodes: ThreeWaySplit[Ids], seed: int
) -> tuple[ThreeWaySplit[Int[Tensor, " kept"]], ThreeWaySplit[Ids]]:
    """The rows to keep, so that no prefix is in two parts, and those rows' groups."""
    too_few = ValueError(
        f"There are only {len(torch.cat(ids).unique())} distinct prefixes at these positions, too "
        "few to hold some out. Raise n_context, or pass hold_out_prefixes=False."
    )
    try:
        kept = hold_out_items(ids, seed).map(lambda each: each.nonzero()[:, 0])
    except ValueError:
        raise too_few from None
    if len(ids.test[kept.test].unique()) < FEWEST_GROUPS:
        raise too_few
    sides = zip(ids, episodes, kept, strict=True)
    return kept, ThreeWaySplit(*(_groups(own[rows], episode[rows]) for own, episode, rows in sides))


def take_unseen(samples: Samples, ids: Ids, seen: Ids, seed: int) -> Samples:
    if share_items(ids, seen):
        is_kept = ~torch.isin(ids, seen) & is_test_item(ids, seed)
        samples, ids = samples.take(is_kept), ids[is_kept]
    if not len(ids):
        raise ValueError("The probe has seen all of these prefixes. Raise n_context.")
    return samples._replace(groups=_groups(ids, samples.groups))


def _groups(ids: Ids, episodes: Ids) -> Ids:
    """Copies of a prefix are one observation. It counts with the first episode that has it."""
    distinct, which = ids.unique(return_inverse=True)
    firsts = torch.zeros_like(distinct).scatter_reduce(
        0, which, episodes, "amin", include_self=False
    )
    return firsts[which]
