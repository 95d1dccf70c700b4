"""An audit's scores by site and context length."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from factorlens.analysis.alignment.pairs import Pairing, pairs_by_site
from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.audit.budget import MAP_SHARE
from factorlens.analysis.audit.reading import SitesByLatent, probe_all
from factorlens.analysis.audit.verdict import Verdict
from factorlens.analysis.passes import collect
from factorlens.analysis.plan import Plan
from factorlens.analysis.probing.sequences import TooFewPrefixesError
from factorlens.analysis.scorers import Scorer
from factorlens.analysis.scoring import point_score
from factorlens.core.batch import NoSuchPositionError
from factorlens.core.protocol import Model
from factorlens.core.site import AnySite
from factorlens.report.text import MODEL_ROW

_N_LENGTHS = 3

MapRow = tuple[str, str, str, int, float]


def by_length(
    model: Model, scorer: Scorer, plan: Plan, verdicts: Mapping[str, Verdict], probed: SitesByLatent
) -> list[MapRow]:
    """Probes are fitted again at each length, and subspaces are only scored."""
    rows: list[MapRow] = []
    for length in sorted({max(1, plan.n_context >> halved) for halved in range(_N_LENGTHS)}):
        shorter = replace(plan, n_context=length, n_episodes=plan.n_episodes // MAP_SHARE)
        probes = {name: verdict.probe for name, verdict in verdicts.items()}
        if length < plan.n_context:
            if not _takes(model, shorter):
                continue
            fitting = _fitting(model, shorter, [site for own in probed.values() for site in own])
            left = {name: [each for each in own if each in fitting] for name, own in probed.items()}
            probes = {}
            with suppress(TooFewPrefixesError):
                probes |= probe_all(model, shorter, {n: s for n, s in left.items() if s})
        for name, verdict in verdicts.items():
            if probe := probes.get(name):
                swept = (row for row in probe._rows if row.control == MODEL_ROW)
                rows += [(name, "probe", str(row.site), length, row.score) for row in swept]
            scores = _swap_scores(model, scorer, shorter, verdict.das) if verdict.das else {}
            rows += [(name, "das", str(site), length, each) for site, each in scores.items()]
    return sorted(rows, key=lambda row: list(verdicts).index(row[0]))


def _takes(model: Model, plan: Plan) -> bool:
    """Some models take one length only. That costs them a map, and not their whole audit."""
    episodes = plan.trial()
    try:
        model.predict(episodes)
    except (ValueError, IndexError) as error:
        warnings.warn(
            f"The maps leave out {plan.n_context} examples, at which the model raises {error!r}. "
            "If it takes only one length, pass maps=False.",
            stacklevel=5,
        )
        return False
    return True


def _swap_scores(
    model: Model, scorer: Scorer, plan: Plan, found: DASResult
) -> dict[AnySite, float]:
    hooks = list(model.hook_dict)
    sites = _fitting(model, plan, list(found.subspaces))
    sites.sort(key=lambda site: hooks.index(site.hook) if site.hook in hooks else len(hooks))
    by_site = pairs_by_site(model, scorer, Pairing(found.target).draw(plan.scoring()), sites)
    return {
        site: point_score(found.metric, pairs.intervene(found.subspaces[site]._swap))
        for site, pairs in by_site.items()
        if pairs.base.shape[-1] == len(found.subspaces[site].basis)  # a joint's width may vary
    }


def _fitting(model: Model, plan: Plan, sites: Sequence[AnySite]) -> list[AnySite]:
    """A site that is tied to token indices may have only the audited length."""
    found, trial = list[AnySite](), plan.trial()
    for site in dict.fromkeys(sites):
        with suppress(NoSuchPositionError):
            found += collect(model, trial, [site])
    return found
