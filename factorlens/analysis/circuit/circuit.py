"""Which few heads give the response to a latent, and what do they read from each other?"""

import math
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.audit.response import why_no_response
from factorlens.analysis.circuit.edges import (
    EDGE_ROLES,
    Edge,
    EdgeScores,
    find_wiring,
    without_edges,
)
from factorlens.analysis.circuit.labels import attention_scores, label_of
from factorlens.analysis.circuit.patching import HeadPatcher
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed, heads_of, is_large
from factorlens.analysis.engine.metrics import ERROR_REMOVED
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.result import Controls, Result, Row
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import answers_differ, effect_scorer
from factorlens.analysis.token_groups import TokenGroups, rearranged
from factorlens.core.checks import check_count, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import Site
from factorlens.core.task import Counterfactuals, Task
from factorlens.report.plots import plot_circuit
from factorlens.report.text import MODEL_ROW, Section

_CONTROLS = ("without", "random", "no_heads")
_DRAWN_FOR_EACH = 8  # pair, since a latent may change few answers
_MOST_FROM_ORDER = 0.2  # of the response
_MOST_WITHOUT = 0.2  # of the response, that the model may keep without its circuit
_LARGE_SHARE = 0.1  # of the response: such a head is in the circuit even if another backs it up
_LEAST_EDGE = 0.01  # likewise
_EDGE_COLUMNS = ["sender", "receiver", "channel", "role", "attribution", "effect", "low", "high"]


@usual_defaults()
def circuit(
    model: Model,
    task: Task,
    latent: str,
    *,
    enough: float = 0.85,
    n_edges: int = 10,
    steps: int = 4,
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int | None = None,
    metric: str | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> "Circuit":
    """Find the few attention heads that give the model's response to a latent, and their edges.

    Each episode is paired with one that has another latent, and its examples in another order
    unless that matters to the model. A
    head outside the circuit gives its output in that one, while embeddings and MLPs run as usual.
    Heads and edges are ranked by integrated gradients, the circuit's size is chosen on validation
    pairs, and all scores are from real patching on test pairs.

    Args:
        model: One of ours, or a wrapped one with `blocks.*.attn.hook_z`. Other heads, such as
            those of an explicit model's predictor, run as usual.
        task: Gives the pairs, by `Task.counterfactuals`.
        latent: What to change, such as `"w"` or `"mapping"`.
        enough: The share of the response that the circuit must give alone, on validation pairs.
        n_edges: At most so many of the edges between its heads are tested, each by itself.
        steps: Backward passes for each pair.
        split: The pairs to score on.
        n_context: The context length. By default the middle of the task's range.
        n_episodes: Pairs to score on. As many choose the size, and half as many rank. By default
            256, or 64 for a model of over 20 million parameters.
        metric: A language model's free answers count whole, unless this is `"first_token"`.
        controls: `False`, or some of `"without"` (the model without the circuit), `"random"` (as
            many heads, drawn anew for each pair) and `"no_heads"`.
        seed: Fixes the pairs and the controls.
    """
    if check_positive("enough", enough) > 1:
        raise ValueError(f"enough is a share of the response, up to 1. Got {enough}.")
    check_count("n_edges", n_edges, at_least=0)
    check_count("steps", steps)
    chosen = choose_controls(controls, _CONTROLS)
    with borrowed(model, task):
        size = (64 if is_large(model) else 256) if n_episodes is None else n_episodes
        plan = Plan.of(task, split, n_context, size, seed)
        check_count("n_context", plan.n_context)
        if not (heads := heads_of(model, plan.trial())):
            raise ValueError(
                "No blocks.*.attn.hook_z runs in this model, so it has no attention heads to make "
                "a circuit of. Use trace, which needs none."
            )
        scorer, groups = effect_scorer(model, plan, metric), TokenGroups(model, plan, heads[0].hook)
        fit, validation, test = plan.parts()
        fit, validation, test = fit.sized(size // 2), validation.sized(size), test.sized(size)
        plain = Contrast(model, scorer, _pairs(validation, latent, reorders=False))
        why_none = why_no_response(plain, Pairing(latent), validation)
        reorders = not why_none and _ignores_order(plain, seed)

        def patcher_on(part: Plan) -> HeadPatcher:
            pairs = _pairs(part, latent, reorders=reorders)
            return HeadPatcher(Contrast(model, scorer, pairs), groups, heads)

        # Rank the heads and the edges, if there is a response to explain.
        chooser, shares = patcher_on(validation), torch.full((len(heads),), torch.nan)
        live, wiring, ranking = torch.zeros(1, len(heads)), None, None
        if not why_none:
            wiring = find_wiring(model, plan, list(chooser.columns)) if n_edges else None
            ranking = EdgeScores(wiring) if isinstance(wiring, dict) else None
            ranker = patcher_on(fit)
            shares = ranker.attributions(live, steps, seed, ranking)
            rank_others = partial(ranker.attributions, steps=-(-steps // 2), seed=seed)
            live = _smallest(chooser, shares, rank_others, enough)
            del ranker, rank_others
        del chooser

        # Test the circuit whole, and then its strongest edges.
        patcher, rows, edges = patcher_on(test), [Row(MODEL_ROW, math.nan, math.nan, math.nan)], []
        if not why_none:
            order = torch.rand(
                len(patcher.contrast.drawn.base),
                len(heads),
                generator=seeded_generator(seed, "random heads"),
            )
            masks = {MODEL_ROW: live, "without": 1 - live, "no_heads": 0 * live}
            masks["random"] = (order.argsort(1) < live.sum()).float()
            rows = [
                Row(n, *ERROR_REMOVED.estimate(patcher.kept(masks[n])))
                for n in (MODEL_ROW, *chosen)
            ]
        if ranking and isinstance(wiring, dict):
            patcher = HeadPatcher(patcher.contrast.of_rows(slice(size // 2)), groups, heads)
            for share, edge, receiver in _strongest(ranking, patcher, live[0] > 0)[:n_edges]:
                kept = ERROR_REMOVED.estimate(without_edges(patcher, wiring, [edge]))
                names = (head_name(heads[edge.sender]), head_name(receiver))
                edges.append((*names, edge.channel, edge.role, share, *kept.rest()))
        attention = attention_scores(model, groups, test.sized(size // 2), heads)
    table = pd.DataFrame({"layer": [e.layer for e in heads], "head": [e.head for e in heads]})
    table = table.assign(in_circuit=(live[0] > 0).tolist(), effect=shares.tolist(), **attention)
    return Circuit._of(
        "circuit",
        latent,
        "response_share",
        model,
        plan,
        rows,
        scorer,
        heads=table.assign(label=table.apply(label_of, axis=1)),
        edges=pd.DataFrame(edges, columns=_EDGE_COLUMNS),
        reordered=reorders,
        _why_none=why_none,
        _why_no_edges=wiring if isinstance(wiring, str) else None,
    )


class Circuit(Result):
    """The result of `circuit`. `.score` is the share of the response that the circuit gives alone.

    If the model's answers do not follow the latent, no head is in it and the score is NaN.

    Attributes:
        heads: A row for each head: its `layer` and `head`, whether it is `in_circuit`, its
            `effect` (its share of the response by integrated gradients), its `induction` and
            `previous_token` scores, and the `label` that those earn it.
        edges: The strongest edges between the circuit's heads. Each has its `sender` and `receiver`
            as `"layer.head"`, the `channel` that reads it, the `role` of its tokens, and the
            `attribution` that ranked it. Its `effect`, from `low` to `high`, is the share of the
            response that is lost when that edge alone is patched.
        reordered: Whether patched heads saw the examples in another order. They do not if order
            matters to the model, and then a head that only moves inputs is left out.
    """

    heads: pd.DataFrame
    edges: pd.DataFrame
    reordered: bool
    _why_none: str | None
    _why_no_edges: str | None

    @property
    def sites(self) -> list[Site]:
        """The circuit's heads, as other analyses take them."""
        chosen = self.heads[self.heads["in_circuit"]]
        pairs = zip(chosen["layer"], chosen["head"], strict=True)
        return [Site(f"blocks.{layer}.attn.hook_z", head=head) for layer, head in pairs]

    def plot(self, ax: Axes | None = None) -> Axes:
        """The circuit's heads by layer, with their labels and their edges."""
        return plot_circuit(self.heads, self.edges, self._summary(), ax)

    def _summary(self) -> str:
        if self._why_none:
            return f"No circuit for {self.target}: {self._why_none}"
        low, high = self.interval
        return (
            f"Circuit for {self.target}: {len(self.sites)} of {len(self.heads)} heads give "
            f"{self.score:z.2f} [{low:z.2f}, {high:z.2f}] of the response"
        )

    def _headline(self) -> str:
        names = {
            "without": "the model without them",
            "random": "as many random heads",
            "no_heads": "no heads",
        }
        controls = "".join(f"; {names[name]} {score:z.2f}" for name, score in self.controls.items())
        no_edges = (
            f" Edges cannot be found, since {self._why_no_edges}." if self._why_no_edges else ""
        )
        if self._why_none:
            return f"{self._summary()}."
        order = (
            ""
            if self.reordered
            else " Order matters here, so heads that only move inputs are left out."
        )
        return f"{self._summary()} on {self.split} data{controls}.{no_edges}{order}"

    def _readable(self) -> pd.DataFrame:
        chosen = self.heads[self.heads["in_circuit"]].drop(columns="in_circuit")
        return chosen.sort_values("effect", ascending=False).round(2)

    def _sections(self) -> list[Section]:
        return [*super()._sections(), Section("Edges", "", table=self.edges.round(2))]

    def __repr__(self) -> str:
        tables = (each for each in (self._readable(), self.edges.round(2)) if len(each))
        return "\n\n".join([self._headline(), *(each.to_string(index=False) for each in tables)])


def head_name(head: Site) -> str:
    return f"{head.layer}.{head.head}"


def _pairs(plan: Plan, latent: str, *, reorders: bool = True) -> Counterfactuals:
    """Of those whose right answers differ, if any do.

    The base has its examples in another order, or no head that only moves inputs would count.
    """
    drawn = Pairing(latent).draw(plan.sized(_DRAWN_FOR_EACH * plan.n_episodes))
    differs = answers_differ(plan.task, drawn.base, drawn.target)
    rows = (differs | ~differs.any()).nonzero()[: plan.n_episodes, 0]
    base, source, target = (each[rows] for each in drawn)
    return Counterfactuals(_reordered(base, plan.seed) if reorders else base, source, target)


def _reordered(episodes: Episodes, seed: int) -> Episodes:
    n = episodes.n_context
    order = torch.rand(len(episodes), n, generator=seeded_generator(seed, "order")).argsort(1)
    return rearranged(episodes, F.pad(order, (0, 1), value=n))


def _ignores_order(plain: Contrast, seed: int) -> bool:
    """If it does not, a new order would pass for a part of the response."""
    if plain.scorer.task.queries_follow_context:
        return False
    answers = plain.runner(_reordered(plain.drawn.target, seed)).unchanged
    return plain.share(plain.distances(answers, plain.wanted())) <= _MOST_FROM_ORDER


def _smallest(
    patcher: HeadPatcher,
    shares: Float[Tensor, " head"],
    rank_others: Callable[[Float[Tensor, "1 head"]], Float[Tensor, " head"]],
    enough: float,
) -> Float[Tensor, "1 head"]:
    """Few heads that give enough alone, and that the model cannot do without."""

    def grown(
        live: Float[Tensor, "1 head"],
        rank: Callable[[Float[Tensor, "1 head"]], Float[Tensor, " head"]],
        suffices: Callable[[Float[Tensor, "1 head"]], bool],
    ) -> Float[Tensor, "1 head"]:
        """It adds half as many heads at a time, and then takes back those that were not needed."""
        if suffices(live):
            return live
        while True:
            places = rank(live).masked_fill(live[0] > 0, math.inf)
            places = places.argsort(descending=True, stable=True).argsort()[None]
            low = int(live.sum())
            high = min(len(shares), low + max(1, low // 2))
            if suffices(live := (places < high).float()) or high == len(shares):
                break
        while high - low > max(1, high // 10):
            middle = (low + high) // 2
            low, high = (low, middle) if suffices((places < middle).float()) else (middle, high)
        return (places < high).float()

    def kept(live: Float[Tensor, "1 head"]) -> float:
        return ERROR_REMOVED.score(patcher.kept(live))

    # The shares add up to the response, so fewer than make half of it need not be tried.
    leading, order = shares.sort(descending=True, stable=True)
    count = max((shares >= _LARGE_SHARE).sum(), (leading.cumsum(0) < shares.sum() / 2).sum())
    # What a circuit lacks depends on what it has, so the others are ranked anew as it grows.
    live = grown((order.argsort() < count)[None].float(), rank_others, lambda e: kept(e) >= enough)
    if kept(1 - live) <= _MOST_WITHOUT:
        return live
    most = kept(0 * live) + _MOST_WITHOUT  # other heads back these up
    return grown(live, lambda _: shares, lambda each: kept(1 - each) <= most)


def _strongest(
    ranking: EdgeScores, patcher: HeadPatcher, is_live: Bool[Tensor, " head"]
) -> list[tuple[float, Edge, Site]]:
    """Between live heads, with each one's receiver. Heads that share their keys share that edge."""
    found = []
    for (layer, channel), scores in ranking.scores.items():
        own = range(len(is_live))[patcher.columns[layer]]
        for role, sender, receiver in (scores >= _LEAST_EDGE).nonzero().tolist():
            n_sharing = len(own) // scores.shape[-1]
            readers = [each for each in own[receiver * n_sharing :][:n_sharing] if is_live[each]]
            if readers and is_live[sender]:
                edge = Edge(sender, layer, channel, receiver, EDGE_ROLES[role])
                found.append(
                    (float(scores[role, sender, receiver]), edge, patcher.heads[readers[0]])
                )
    return sorted(found, key=lambda each: -each[0])
