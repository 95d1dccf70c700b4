"""What probes of token sequences need: beliefs as labels, and telling prefixes apart."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.analysis.engine.hooks import Vectors
from factorlens.analysis.engine.plan import FEWEST_GROUPS, ThreeWaySplit
from factorlens.analysis.engine.runner import BATCH_SIZE
from factorlens.analysis.engine.splitting import hold_out_items, is_test_item, share_items
from factorlens.analysis.readouts.principal_axes import MatrixView
from factorlens.analysis.readouts.readout import Readout, Samples
from factorlens.core.batch import NO_ITEM
from factorlens.core.checks import check_finite
from factorlens.core.episodes import Episodes
from factorlens.core.sequences import BELIEF, SequenceTask
from factorlens.core.task import Task
from factorlens.core.variables import Continuous

Ids = Int[Tensor, " n"]

_MOST_NUMBERS_DRAWN = 2**15


class TooFewPrefixesError(ValueError):
    """The sequences are so short, or so alike, that a probe has no new prefixes to be scored on."""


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


def holds_out_prefixes(task: Task, hold_out_prefixes: bool | None) -> bool:
    if not isinstance(hold_out_prefixes, bool | None):
        raise TypeError(
            f"hold_out_prefixes must be True, False or None, got {hold_out_prefixes!r}."
        )
    if hold_out_prefixes and not isinstance(task, SequenceTask):
        raise ValueError(
            f"{type(task).__name__} is no sequence task, so it has no prefixes. Leave "
            "hold_out_prefixes out."
        )
    return isinstance(task, SequenceTask) and hold_out_prefixes is not False


def prefix_ids(episodes: Episodes, items: Int[Tensor, " k"]) -> Ids:
    """For each sample, a hash of the tokens up to its own. With no item, it may have seen all."""
    tokens = episodes.x.long() + 1
    multipliers = np.random.RandomState(0).randint(2**62, size=tokens.shape[1], dtype=np.int64)
    hashes = (tokens * torch.from_numpy(multipliers)).cumsum(1)
    return hashes[:, items.where(items != NO_ITEM, tokens.shape[1] - 1)].flatten()


def unseen_prefixes(
    ids: ThreeWaySplit[Ids], episodes: ThreeWaySplit[Ids], seed: int
) -> tuple[ThreeWaySplit[Int[Tensor, " kept"]], ThreeWaySplit[Ids]]:
    """The rows to keep, so that no prefix is in two parts, and those rows' groups."""
    too_few = TooFewPrefixesError(
        f"There are only {len(torch.cat(ids).unique())} distinct prefixes at these positions, too "
        f"few to hold out {FEWEST_GROUPS} for the score. Raise n_context or n_episodes, or choose "
        "later positions. With hold_out_prefixes=False, probe scores prefixes that it was fitted "
        "on, which it can memorise."
    )
    try:
        kept = hold_out_items(ids, seed).map(lambda each: each.nonzero()[:, 0])
    except ValueError:
        raise too_few from None
    if len(ids.test[kept.test].unique()) < FEWEST_GROUPS:
        raise too_few
    sides = zip(ids, episodes, kept, strict=True)
    return kept, ThreeWaySplit(*(_groups(own[rows], episode[rows]) for own, episode, rows in sides))


def has_enough_prefixes(
    episodes: ThreeWaySplit[Episodes], items: Int[Tensor, " k"], seed: int
) -> bool:
    ids = episodes.map(lambda each: prefix_ids(each, items))
    try:
        unseen_prefixes(ids, ids, seed)
    except TooFewPrefixesError:
        return False
    return True


def take_unseen(samples: Samples, ids: Ids, seen: Ids, seed: int) -> Samples:
    if share_items(ids, seen):
        is_kept = ~torch.isin(ids, seen) & is_test_item(ids, seed)
        samples, ids = samples.take(is_kept), ids[is_kept]
    if (count := len(ids.unique())) < FEWEST_GROUPS:
        raise TooFewPrefixesError(
            f"Only {count} of these prefixes are held out from the probe, and a score needs "
            f"{FEWEST_GROUPS}. Raise n_context or n_episodes."
        )
    return samples._replace(groups=_groups(ids, samples.groups))


def _groups(ids: Ids, episodes: Ids) -> Ids:
    """Copies of a prefix are one observation. It counts with the first episode that has it."""
    distinct, which = ids.unique(return_inverse=True)
    firsts = torch.zeros_like(distinct).scatter_reduce(
        0, which, episodes, "amin", include_self=False
    )
    return firsts[which]
