"""What does one group of tokens read from another? Cut that route, and see what is left."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import pandas as pd
import torch
from jaxtyping import Bool
from matplotlib.axes import Axes
from torch import Tensor

from factorlens.analysis.audit.measure import why_no_response
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.edits import Edit
from factorlens.analysis.engine.hooks import Hook, borrowed, hooked, shapes_at
from factorlens.analysis.engine.metrics import Estimate
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.positions import Activation, Vectors
from factorlens.analysis.engine.result import Controls, Result, Row
from factorlens.analysis.engine.runner import (
    BATCH_SIZE,
    Name,
    collect,
    whole_activations,
    whole_pass,
)
from factorlens.analysis.engine.scan import choose_controls
from factorlens.analysis.engine.scorers import effect_scorer
from factorlens.analysis.token_groups import GROUPS, TokenGroups, TokenTable, spliced
from factorlens.core.algorithms import Algorithm
from factorlens.core.batch import NO_ITEM, Answers
from factorlens.core.checks import check_count, check_name, listed
from factorlens.core.episodes import Episodes
from factorlens.core.progress import progress_bar
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import AnySite, Site
from factorlens.core.task import Task
from factorlens.report.plots import plot_site_map
from factorlens.report.text import MODEL_ROW

TokenPairs = Bool[Tensor, "#batch reader source"]
Route = Callable[[TokenTable], TokenPairs]
"""The pairs of tokens between which nothing of the latent may pass."""

OTHERS, ITSELF = "other examples", "own example"
ALL_LAYERS = "all layers"

_NEEDED = ("hook_k", "hook_v", "hook_attn_scores", "hook_pattern", "hook_z")
_USUAL = (
    ("examples", "query"),
    ("examples", OTHERS),
    ("examples", ITSELF),
    ("examples", "no role"),
    ("no role", "query"),
    ("no role", "examples"),
    ("query", "examples"),
)
_UNKNOWN_TOKENS = "it is not known which tokens are each example's, as positions= in wrap can say"
_ONLY_SHOWN = "its hooks inside attention show values that it does not go on to use"
_PAIRS_TO_CHECK = 24
_MOST_PAST_ATTENTION = 0.3  # of the response; a cut between prompts of two lengths is not exact
_MOST_FROM_OTHERS = 0.02  # of the change on an example's token
_ROUNDING = 1e-6


@usual_defaults()
def routes(
    model: Model,
    task: Task,
    latent: str,
    *,
    algorithm: Algorithm | str | None = None,
    between: Iterable[tuple[str, str]] | None = None,
    mode: str = "patch",
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 512,
    metric: str | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> "RouteMap":
    """Keep a latent's change from passing between two groups of tokens, layer by layer.

    Two episodes have the same inputs and differ in the latent. The second runs, but along a route
    its tokens read the first one's keys and values. The map has the share of the response that is
    then lost. The score is the direct share: what is left when the latent may pass only from each
    example to the query. Options that are not listed are `trace`'s.

    Args:
        model: One of ours, or a wrapped one with TransformerLens's hooks inside attention.
        between: The routes to map, each as `(source, reader)`. The groups are `"examples"`, `"x"`,
            `"y"`, `"last example"`, `"no role"` and `"query"`, and a reader may also be
            `"other examples"` or the source's `"own example"`. By default, all the main routes.
        mode: `"patch"` is as above, and `"cut"` makes the reader pay the source no attention. The
            direct share is always by patching.
        n_episodes: Pairs to score on.
        controls: `False`, or `"same_latent"`: the direct share's cut, but from an episode with the
            same latent. If that is low too, the cut does harm merely by mixing two episodes.
    """
    plan, pairing = Plan.of(task, split, n_context, n_episodes, seed, algorithm), Pairing(latent)
    check_count("n_context", plan.n_context)
    check_name("mode", mode, ("patch", "cut"))
    pairing.check_contexts("routes", plan)
    wanted = _USUAL if between is None else list(map(_checked, listed("between", between)))
    has_control = bool(choose_controls(controls, ["same_latent"]))
    with borrowed(model, task):
        scorer, drawn = effect_scorer(model, plan, metric), pairing.draw(plan.scoring())
        contrast = Contrast(model, scorer, drawn)
        cuts = AttentionCuts(contrast, TokenGroups(model, plan, attention_inputs(contrast) or None))
        if cuts.why_not:
            raise ValueError(
                f"The routes of this model cannot be cut: {cuts.why_not}. The audit measures the "
                "direct share without that, as verdict.direct, and trace needs no attention."
            )
        doubt = why_no_response(contrast, pairing, plan)

        def row(name: str, answers: Answers, layer: str | None) -> Row:
            site = None if layer is None else Site(layer + "hook_pattern")
            return Row(MODEL_ROW, *contrast.kept(answers).rest(), site, label=name, selected=False)

        named = {" → ".join(each): _route(plan.task, *each) for each in wanted}
        whole = cuts.answers(
            {name: dict.fromkeys(cuts.layers, route) for name, route in named.items()}, mode=mode
        )
        # Nothing flows along a route that the model's mask forbids.
        lost = {name: contrast.share(contrast.missed(each)) for name, each in whole.items()}
        flows = [name for name in named if between or lost[name] > _ROUNDING]
        by_layer = {(n, at): {at: named[n]} for at in cuts.layers for n in flows}
        found = cuts.answers(by_layer, mode=mode)
        rows = [row(name, each, at) for (name, at), each in found.items()]
        rows += [row(name, whole[name], None) for name in flows]
        rows.append(Row(MODEL_ROW, *cuts.direct(), label="direct share"))
        rows += [Row("same_latent", *cuts.direct(same_latent=True))] if has_control else []
    return RouteMap._of(
        "routes", latent, "response_share", model, plan, rows, scorer, mode=mode, _doubt=doubt
    )


class RouteMap(Result):
    """The result of `routes`. `.score` is the direct share, or NaN if the answers do not move.

    Attributes:
        mode: Whether the map's routes were patched or cut.
    """

    mode: str
    _doubt: str | None

    def to_map(self) -> pd.DataFrame:
        """The share of the response that is lost, by layer and route."""
        table: dict[str, dict[str, float]] = defaultdict(dict)
        for row in (each for each in self._swept if not each.selected):
            layer = row.site.hook.removesuffix(".hook_pattern") if row.site else ALL_LAYERS
            table[layer][str(row.label)] = row.score
        return pd.DataFrame(list(table.values()), index=list(table))

    def plot(self, ax: Axes | None = None) -> Axes:
        """The map."""
        verb = "patched" if self.mode == "patch" else "cut"
        title = f"Response to {self.target} that is lost when a route is {verb}"
        return plot_site_map(self.to_map(), title, ax, columns="From the source to the reader")

    def _headline(self) -> str:
        doubt = f"Mind that {self._doubt}. " if self._doubt else ""
        low, high = self.interval
        controls = "".join(
            f", and {e:z.2f} if the cut is from the same latent" for e in self.controls.values()
        )
        return (
            f"routes of {self.target}: the direct share is {self.score:z.2f} [{low:z.2f}, "
            f"{high:z.2f}] on {self.split} data{controls}. {doubt}Lost without each route:"
        )

    def _readable(self) -> pd.DataFrame:
        return self.to_map().map("{:z.2f}".format).reset_index(names="")


class _UnusedScoresError(ValueError):
    """The model made its attention pattern from other scores than a hook gave it."""


def attention_inputs(contrast: Contrast) -> list[str]:
    """The keys of each attention layer in `blocks` in which all the hooks that a cut needs run."""
    needed = re.compile(rf"blocks\.\d+\.attn\.({'|'.join(_NEEDED)})")
    names = list(filter(needed.fullmatch, contrast.model.hook_dict))
    run = shapes_at(contrast.model, contrast.drawn.base, names) if names else {}
    keys = (name for name in run if name.endswith("hook_k"))
    return [name for name in keys if all(name.replace("hook_k", e) in run for e in _NEEDED)]


class AttentionCuts:
    """Measures what is left of a contrast's response when the latent cannot take some routes.

    Each episode runs twice in one batch, and its second copy has the other's keys and values.
    The copies share their scores, divide the pattern between them, and add up their outputs. So the
    model's own code does all the arithmetic, whatever its positions, masks and scales are.

    Attributes:
        why_not: The reason, if this model's routes cannot be cut in this way.
    """

    def __init__(self, contrast: Contrast, groups: TokenGroups) -> None:
        self._contrast, self._groups, self._task = contrast, groups, contrast.scorer.task
        self.layers = [name.removesuffix("hook_k") for name in attention_inputs(contrast)]
        self.why_not = self._check()

    def direct(self, *, same_latent: bool = False) -> Estimate:
        """When it may pass only from each example to the query."""

        def all_but_direct(tokens: TokenTable) -> TokenPairs:
            return ~(tokens.group("query")[..., None] | _is_own(self._task, tokens))

        def relays_too(tokens: TokenTable) -> TokenPairs:
            is_itself = torch.eye(tokens.items.shape[1], dtype=torch.bool)
            return ~(tokens.group("query")[..., None] | is_itself)

        # A chain's token may read the one before it in any one layer. More would make a relay.
        cuts = [dict.fromkeys(self.layers, all_but_direct)]
        if self._task.queries_follow_context:
            closed = dict.fromkeys(self.layers, relays_too)
            cuts = [closed | {at: all_but_direct} for at in self.layers[:-1]] or cuts
        other = _same_latent(self._contrast) if same_latent else None
        return max(map(self._contrast.kept, self.answers(dict(enumerate(cuts)), other).values()))

    def apart(self) -> Estimate:
        """When it may take any route but that from one example to another."""
        route = _route(self._task, "examples", OTHERS)
        return self._contrast.kept(self.answers({0: dict.fromkeys(self.layers, route)})[0])

    def answers(
        self,
        cuts: Mapping[Name, Mapping[str, Route]],
        other: Episodes | None = None,
        mode: str = "patch",
        contrast: Contrast | None = None,
    ) -> dict[Name, Answers]:
        """Under each cut, a route for each of its layers, to the base's keys or `other`'s."""
        contrast = contrast or self._contrast
        model, batch = contrast.model, contrast.prepare(contrast.drawn.target)
        theirs = contrast.prepare(other or contrast.drawn.base)
        passes = batch.passes(BATCH_SIZE // 2)
        found: dict[Name, list[Answers]] = {name: [] for name in cuts}
        hooks = [layer + name for layer in self.layers for name in ("hook_k", "hook_v")]
        with progress_bar("Cutting routes", len(batch.episodes) * len(cuts), "answer") as advance:
            for rows in passes if cuts else ():
                given = whole_activations(model, theirs, rows, hooks)
                table = cache(partial(TokenTable.of, self._groups, hooks[0], batch, theirs, rows))
                for name, layers in cuts.items():
                    own = (_cutting(at, route, table, given, mode) for at, route in layers.items())
                    # The copies' outputs are added up before a user's hook changes them.
                    sums = [(at + "hook_z", _added) for at in layers if mode == "patch"]
                    with hooked(model, list(chain(*own))), hooked(model, sums, first=True):
                        answers = whole_pass(model, batch, rows.repeat(1 + (mode == "patch")))
                    found[name].append(answers[-len(rows) :].float().cpu())
                    advance(len(rows))
        order = torch.cat(list(passes)).argsort()
        return {name: torch.cat(each)[order] for name, each in found.items()}

    def _check(self) -> str | None:
        """Cutting nothing has to change nothing, and cutting everything has to end the response."""
        contrast = self._contrast.of_telling_pairs(_PAIRS_TO_CHECK)
        if not self.layers:
            return f"it has no blocks.*.attn with {', '.join(_NEEDED)}"
        if contrast.model._ablation is not None:
            return "its attention is ablated"
        if not _knows_examples(contrast, self._groups, self.layers[0] + "hook_k"):
            return _UNKNOWN_TOKENS

        def nothing(tokens: TokenTable) -> TokenPairs:
            return torch.zeros(1, *[tokens.items.shape[1]] * 2, dtype=torch.bool)

        def everything(tokens: TokenTable) -> TokenPairs:
            return ~nothing(tokens)

        cuts = {each: dict.fromkeys(self.layers, each) for each in (nothing, everything)}
        try:
            with warnings.catch_warnings():  # a bridge warns of what this is to find out
                warnings.filterwarnings("ignore", "A hook on .* returned a modified tensor")
                found = self.answers(cuts, contrast=contrast)
        except _UnusedScoresError:
            return _ONLY_SHOWN
        lost = {cut: contrast.share(contrast.missed(each)) for cut, each in found.items()}
        if lost[nothing] > _MOST_PAST_ATTENTION / 10:
            return _ONLY_SHOWN
        if 1 - lost[everything] > _MOST_PAST_ATTENTION:
            return "the latent also gets past attention, as through the length of its prompt"
        return None


class TokenExchange:
    """As `AttentionCuts`, for a model without hooks there. It takes a pass for each example.

    Each example's tokens get the values that they have when only that example is the target's.
    What a layer does between two hooks stays hidden.
    """

    def __init__(self, contrast: Contrast, plan: Plan, groups: TokenGroups) -> None:
        self._contrast, self._n_context = contrast, groups.n_context
        self.why_not: str | None = None
        if not groups.is_default:
            with suppress(ValueError):  # a wrapped model need have no default sites
                groups = TokenGroups(contrast.model, plan, None)
        hooks = [e.usual.hook for e in groups.layers if isinstance(e.usual, Site)]
        if not contrast.prepare(contrast.drawn.base).has_fixed_layout:
            self.why_not = "it has no hooks inside attention, and its tokens move between episodes"
        elif not hooks or not _knows_examples(contrast, groups, hooks[0]):
            self.why_not = _UNKNOWN_TOKENS
        else:
            self._items = {
                Site(hook, tuple(range(len(items)))): torch.tensor(items)
                for hook in dict.fromkeys(hooks)
                for items in [groups.items_by_token(hook)]
            }
            self._alone = self._each_alone(contrast.drawn.base)

    def direct(self, *, same_latent: bool = False) -> Estimate:
        values = self._each_alone(_same_latent(self._contrast)) if same_latent else self._alone
        return self._left(values, NO_ITEM)

    def apart(self) -> Estimate:
        return self._left(self._alone, 0)

    def may_be_recurrent(self) -> bool:
        """Whether the last example's tokens hear of the others, as the query then may."""
        base, _, target = self._contrast.drawn
        before, after = (
            collect(self._contrast.model, e, list(self._items)) for e in (base, target)
        )
        for site, items in self._items.items():
            last = items == self._n_context - 1
            missed, whole = (
                (e[site] - after[site])[:, last].square().sum() for e in (self._alone, before)
            )
            if missed > _MOST_FROM_OTHERS * whole:
                return True
        return False

    def _each_alone(self, others: Episodes) -> dict[AnySite, Vectors]:
        model, sites = self._contrast.model, list(self._items)
        values = collect(model, others, sites)
        for example in range(self._n_context):
            found = collect(model, spliced(others, self._contrast.drawn.target, [example]), sites)
            for site, items in self._items.items():
                values[site][:, items == example] = found[site][:, items == example]
        return values

    def _left(self, values: Mapping[AnySite, Vectors], first_item: int) -> Estimate:
        """With the values of the examples' tokens and, from `NO_ITEM` on, of those with no role."""
        contrast, edits = self._contrast, []
        for site, items in self._items.items():
            if len(taken := ((first_item <= items) & (items < self._n_context)).nonzero()[:, 0]):
                own = replace(site, position=tuple(taken.tolist()))
                edits.append(Edit(own, values[site][:, taken]))
        [(_, answers)] = contrast.runner(contrast.drawn.target).run({0: edits}, settle=False)
        return contrast.kept(answers)


def _cutting(
    layer: str,
    route: Route,
    table: Callable[[int], TokenTable],
    given: Mapping[str, Activation],
    mode: str,
) -> list[Hook]:
    def is_cut(scores: Tensor) -> Bool[Tensor, "#batch 1 reader source"]:
        return route(table(scores.shape[-1]))[:, None].to(scores.device)

    def block(scores: Tensor, hook: object) -> Tensor:
        return scores.masked_fill(is_cut(scores), torch.finfo(scores.dtype).min)

    def silence(pattern: Tensor, hook: object) -> Tensor:
        """For a reader that has nothing else to attend to, and for attention with no softmax."""
        return pattern.masked_fill(is_cut(pattern), 0)

    def take(name: str, own: Activation, hook: object) -> Activation:
        return torch.cat([own.chunk(2)[0], table(own.shape[1]).aligned(given[layer + name])])

    def share(scores: Tensor, hook: object) -> Tensor:
        ours, theirs = scores.chunk(2)
        return torch.cat([theirs.where(is_cut(scores), ours)] * 2)

    def divide(pattern: Tensor, hook: object) -> Tensor:
        (ours, theirs), cut = pattern.chunk(2), is_cut(pattern)
        if not ours.allclose(theirs, atol=0.02):
            raise _UnusedScoresError
        return torch.cat([ours.masked_fill(cut, 0), theirs.masked_fill(~cut, 0)])

    if mode == "cut":
        return [(layer + "hook_attn_scores", block), (layer + "hook_pattern", silence)]
    taking: list[Hook] = [(layer + name, partial(take, name)) for name in ("hook_k", "hook_v")]
    return [*taking, (layer + "hook_attn_scores", share), (layer + "hook_pattern", divide)]


def _added(z: Activation, hook: object) -> Activation:
    return torch.cat([torch.add(*z.chunk(2))] * 2)


def _same_latent(contrast: Contrast) -> Episodes:
    """Other examples of the target's latent. They have its query, since examples may read that."""
    _, source, target = contrast.drawn
    return spliced(source, target, range(target.n_context, target.n_context + target.n_query))


def _route(task: Task, source: str, reader: str) -> Route:
    def pairs(tokens: TokenTable) -> TokenPairs:
        is_apart = ~torch.eye(tokens.items.shape[1], dtype=torch.bool)
        readers = tokens.group("examples" if reader in (OTHERS, ITSELF) else reader)
        found = readers[..., None] & tokens.group(source)[:, None] & is_apart
        if reader not in (OTHERS, ITSELF):
            return found
        return found & (_is_own(task, tokens) == (reader == ITSELF))

    return pairs


def _is_own(task: Task, tokens: TokenTable) -> TokenPairs:
    """Whether both tokens are of one example. In a chain, that is a token and the one before it."""
    reader, source = tokens.items[..., None], tokens.items[:, None]
    follows = (reader == source + 1) & task.queries_follow_context
    return ((reader == source) | follows) & (source != NO_ITEM)


def _knows_examples(contrast: Contrast, groups: TokenGroups, hook: str) -> bool:
    if contrast.prepare(contrast.drawn.base).has_fixed_layout:
        return set(range(groups.n_context)) <= set(groups.items_by_token(hook))
    layer = groups.layer_at(hook)
    return bool(layer.growing and layer.asking)


def _checked(route: object) -> tuple[str, str]:
    if isinstance(route, str) or not isinstance(route, Sequence) or len(route) != 2:
        raise TypeError(
            f"between takes a list of (source, reader), such as [('y', 'query')]. Got {route!r}."
        )
    check_name("source", route[0], GROUPS)
    check_name("reader", route[1], (*GROUPS, OTHERS, ITSELF))
    return route[0], route[1]
