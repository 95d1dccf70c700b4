"""Which few heads give the response to a latent, and what do they read from each other?"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.audit.measure import why_no_response
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed, heads_of, is_large
from factorlens.analysis.engine.metrics import ERROR_REMOVED
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.result import Controls, Result, Row
from factorlens.analysis.engine.runner import BATCH_SIZE, whole_activations
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import answers_differ, effect_scorer
from factorlens.analysis.head_patching import (
    EDGE_ROLES,
    Edge,
    EdgeScores,
    HeadPatcher,
    Live,
    find_wiring,
    hook_beside,
    without_edge,
)
from factorlens.analysis.token_groups import TokenGroups, TokenTable, rearranged
from factorlens.core.checks import check_count, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import Site, members
from factorlens.core.task import Counterfactuals, Task
from factorlens.report.plots import plot_circuit
from factorlens.report.text import MODEL_ROW, Section

Ranker = Callable[[Live], Float[Tensor, " head"]]

_CONTROLS = {
    "without": "the model without them",
    "random": "as many random heads",
    "no_heads": "no heads",
}
_DRAWN_FOR_EACH = 8  # pair, since a latent may change few answers
_MOST_FROM_ORDER = 0.2  # of the response
_MOST_WITHOUT = 0.2  # of the response, that the model may keep without its circuit
_LARGE_SHARE = 0.1  # of the response: such a head is in the circuit even if another backs it up
_LEAST_EDGE = 0.01  # likewise
_EDGE_COLUMNS = ["sender", "receiver", "channel", "role", "attribution", "effect", "low", "high"]
_SCORES = ("induction", "previous_token")
_LEAST_ATTENTION = 0.3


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
    unless that matters to the model. A head outside the circuit gives its output in that one, while
    embeddings and MLPs run as usual. Heads and edges are ranked by integrated gradients, the
    circuit's size is chosen on validation pairs, and all scores are from real patching on test
    pairs. Options that are not listed are `trace`'s.

    Args:
        model: One of ours, or a wrapped one with `blocks.*.attn.hook_z`. Other heads, such as
            those of an explicit model's predictor, run as usual.
        enough: The share of the response that the circuit must give alone, on validation pairs.
        n_edges: At most so many of the edges between its heads are tested, each by itself.
        steps: Backward passes for each pair.
        n_episodes: Pairs to score on. As many choose the size, and half as many rank. By default
            256, or 64 for a model of over 20 million parameters.
        controls: `False`, or some of `"without"` (the model without the circuit), `"random"` (as
            many heads, drawn anew for each pair) and `"no_heads"`.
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
            generator = seeded_generator(seed, "random heads")
            order = torch.rand(len(patcher.contrast.drawn.base), len(heads), generator=generator)
            masks = {MODEL_ROW: live, "without": 1 - live, "no_heads": 0 * live}
            masks["random"] = (order.argsort(1) < live.sum()).float()
            outcomes = {name: patcher.kept(masks[name]) for name in (MODEL_ROW, *chosen)}
            rows = [Row(name, *ERROR_REMOVED.estimate(each)) for name, each in outcomes.items()]
        if ranking and isinstance(wiring, dict):
            patcher = HeadPatcher(patcher.contrast.of_rows(slice(size // 2)), groups, heads)
            for share, edge, receiver in _strongest(ranking, patcher, live[0] > 0)[:n_edges]:
                kept = ERROR_REMOVED.estimate(without_edge(patcher, wiring, edge))
                names = (f"{each.layer}.{each.head}" for each in (heads[edge.sender], receiver))
                edges.append((*names, edge.channel, edge.role, share, *kept.rest()))
        attention = attention_scores(model, groups, test.sized(size // 2), heads)
    table = pd.DataFrame({"layer": [e.layer for e in heads], "head": [e.head for e in heads]})
    table = table.assign(in_circuit=(live[0] > 0).tolist(), effect=shares.tolist(), **attention)
    common = ("circuit", latent, "response_share", model, plan, rows, scorer)
    return Circuit._of(
        *common,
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
        if self._why_none:
            return f"{self._summary()}."
        controls = "".join(f"; {_CONTROLS[name]} {e:z.2f}" for name, e in self.controls.items())
        text = f"{self._summary()} on {self.split} data{controls}."
        if self._why_no_edges:
            text += f" Edges cannot be found, since {self._why_no_edges}."
        if not self.reordered:
            text += " Order matters here, so heads that only move inputs are left out."
        return text

    def _readable(self) -> pd.DataFrame:
        chosen = self.heads[self.heads["in_circuit"]].drop(columns="in_circuit")
        return chosen.sort_values("effect", ascending=False).round(2)

    def _sections(self) -> list[Section]:
        return [*super()._sections(), Section("Edges", "", table=self.edges.round(2))]

    def __repr__(self) -> str:
        tables = (each for each in (self._readable(), self.edges.round(2)) if len(each))
        return "\n\n".join([self._headline(), *(each.to_string(index=False) for each in tables)])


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
    return plain.share(plain.missed(answers)) <= _MOST_FROM_ORDER


def _smallest(patcher: HeadPatcher, shares: Tensor, rank_others: Ranker, enough: float) -> Live:
    """Few heads that give enough alone, and that the model cannot do without."""

    def grown(live: Live, rank: Ranker, suffices: Callable[[Live], bool]) -> Live:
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

    def kept(live: Live) -> float:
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
                share = float(scores[role, sender, receiver])
                found.append((share, edge, patcher.heads[readers[0]]))
    return sorted(found, key=lambda each: -each[0])


def attention_scores(
    model: Model, groups: TokenGroups, plan: Plan, heads: Sequence[Site]
) -> dict[str, list[float]]:
    """From 0 for uniform attention to 1. Each is the higher of two, as models tokenise differently.

    An induction head attends from the token that answers to the outputs of the query's input, or
    from every token of a repeated example to the one after its first occurrence. A previous-token
    head attends from an example's output to its input, or from every token to the one before it.
    """
    hooks = [hook_beside(each, "hook_pattern") for each in dict.fromkeys(e.hook for e in heads)]
    if not all(name in model.hook_dict for name in hooks):
        return {name: [math.nan] * len(heads) for name in _SCORES}
    n, is_chain = plan.n_context, plan.task.queries_follow_context
    period = n if is_chain else -(-n // 2)
    episodes = plan.sample() if is_chain else _repeating(plan.sample(), period)
    is_same = (episodes.x_context == episodes.x_query).reshape(len(episodes), n, -1).all(-1)
    batch, sums, counts = model.prepare(episodes), torch.zeros(4, len(heads)), torch.zeros(4, 1)
    asking = batch.locate(members(groups.layer_at(heads[0].hook).usual)[0]).positions
    for rows in batch.passes(BATCH_SIZE // 8):
        found = whole_activations(model, batch, rows, hooks)
        patterns = torch.cat(list(found.values()), 1).float().cpu()
        width = patterns.shape[-1]
        tokens = TokenTable.of(groups, heads[0].hook, batch, batch, rows, width)
        items = (tokens.items - int(is_chain)).expand(len(rows), -1)  # in a chain, the next token
        is_output = (items >= 0) & (items < n) & (tokens.is_y | is_chain | ~tokens.is_y.any())
        is_wanted = is_output & is_same[rows].gather(1, items.clamp(0, n - 1))
        reader, source = torch.arange(width)[:, None], torch.arange(width)
        last = asking.expand(len(episodes), -1)[rows, -1, None, None] % width
        is_repeat = ((items >= period) & (items < n))[..., None]
        is_later = ((items > 0) & (items < n))[..., None]  # the first example may be padded
        shift = (_last(items == period) - _last(items == 0))[:, None, None]
        wanted = (
            (reader == last) & is_wanted[:, None],
            is_repeat & (source == reader - shift + 1) & (shift > 1),
            (source == reader - 1) & is_output[..., None] & (tokens.is_x | is_chain)[:, None],
            (source == reader - 1) & is_later,
        )
        is_visible = patterns.ne(0).any(1)
        uniform = is_visible / is_visible.sum(-1, keepdim=True).clamp(min=1)
        for number, where in enumerate(wanted):
            chance = (uniform * where).sum()
            sums[number] += torch.einsum("bhrs,brs->h", patterns, where.float()) - chance
            counts[number] += where.any(-1).sum() - chance
    means = (sums / counts.clamp(min=1)).unflatten(0, (2, 2)).amax(1)
    return dict(zip(_SCORES, means.tolist(), strict=True))


def label_of(head: "pd.Series[Any]") -> str:
    best = max(_SCORES, key=lambda name: head[name])
    return best.replace("_", " ") if head[best] >= _LEAST_ATTENTION else ""


def _repeating(episodes: Episodes, period: int) -> Episodes:
    """The examples come again after so many, and each query is one of their inputs."""
    items = (torch.arange(episodes.n_context + 1) % period).repeat(len(episodes), 1)
    items[:, -1] = torch.arange(len(episodes)) % period
    return rearranged(episodes, items)


def _last(where: Bool[Tensor, "batch pos"]) -> Int[Tensor, " batch"]:
    return (where * torch.arange(where.shape[1])).amax(1)
