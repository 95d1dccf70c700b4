"""One vector that stands in for a class's examples: task vectors, and Todd et al.'s."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from factorlens.analysis.engine.edits import Edit, Edits
from factorlens.analysis.engine.hooks import Hook, borrowed, checked_sites, heads_of, placed
from factorlens.analysis.engine.metrics import Estimate, Metric, MetricOption, Outcome
from factorlens.analysis.engine.plan import Plan, check_has_g
from factorlens.analysis.engine.result import Controls, Result, check_weights
from factorlens.analysis.engine.runner import mean_vectors, run_each, users_hook
from factorlens.analysis.engine.scan import Scan, Trial, choose_controls
from factorlens.analysis.engine.scorers import FIRST_TOKEN, Scorer, units_of
from factorlens.analysis.residual_parts import head_outputs
from factorlens.analysis.steer import LatentValues
from factorlens.core.batch import Answers, Grades, Rows
from factorlens.core.checks import check_count, check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import AnySite, Site, Sites, as_site, members, plain_sites
from factorlens.core.task import Task, TextTask, own_prediction
from factorlens.core.variables import Categorical, Continuous
from factorlens.report.plots import plot_map
from factorlens.report.text import literal

SiteVectors = Mapping[Site, Float[Tensor, "n d"]]
"""Several vectors at a site are dealt out to the episodes in turn."""

Class = int | Sequence[int]

_MODES = ("add", "patch")
_OTHER = "other_vector"
_MORE_WITHOUT_CONTEXT = 4  # such prompts are short, and many are the same
_PAPERS_CONTEXT = 10
_COUNTS = (1, 2, 3, 5, 7, 10, 14, 20, 30, 50, 100)
_MOST_OF_THE_HEADS = 0.25
_RANDOM_DRAWS = 64


class VectorResult(Result):
    """The result of `task_vector`. `.score` is the model's with the vector and no examples.

    Attributes:
        mode: Whether the score is for adding the vector (`"add"`) or for replacing the activation
            with it (`"patch"`).
    """

    mode: str
    _vectors: Mapping[Site, Float[Tensor, " d"]]
    _fingerprint: str

    @property
    def vector(self) -> Float[Tensor, " d"]:
        """That of the selected site or, in a `Joint`, of its first."""
        assert self.site is not None
        return self._vectors[members(self.site)[0]].clone()

    @usual_defaults()
    def hook(
        self,
        model: Model | None = None,
        *,
        site: AnySite | str | None = None,
        mode: str | None = None,
        scale: float = 1.0,
        allow_other_model: bool = False,
    ) -> Hook:
        """The vector as a TransformerLens hook, `(name, function)`.

        On free text it acts on the prompt's last token, and not on padding or generated tokens.

        Args:
            model: What `wrap` returned, or one of our models. Without it, the weights are not
                checked.
            site: Any site of the vector's width. By default the selected one. A swept site gets the
                vector that was scored there, and any other gets `.vector`.
            mode: `"add"` or `"patch"`. By default the one that was scored.
            scale: A factor on the vector.
            allow_other_model: Accept other weights than those that the vector is from.
        """
        chosen, mode = as_site(site or self.site or ""), mode or self.mode
        check_name("mode", mode, _MODES)
        if not math.isfinite(scale):
            raise ValueError(f"scale must be finite, got {scale}.")
        if model is not None:
            with borrowed(model):
                checked_sites(model, chosen)
            check_weights("vector", model, None if allow_other_model else self._fingerprint)
        swept = {replace(at, position=None): e for at, e in reversed([*self._vectors.items()])}
        swept |= self._vectors
        for at in members(chosen):
            if model is None and isinstance(at.position, str) and at.position != "readout":
                raise ValueError(f"Free text has no {at.position!r} token. Pass the wrapped model.")
        vectors = {at: scale * swept.get(at, self.vector)[None] for at in members(chosen)}
        return users_hook(model, _edits(chosen, vectors, mode))


class FunctionVector(VectorResult):
    """The result of `function_vector`.

    Attributes:
        heads: Those whose mean outputs add up to the vector, the strongest first.
        examples: The episodes that the heads' means are over.
        shuffled: The episodes with shuffled labels, on which the heads' effects were measured.
    """

    heads: tuple[Site, ...]
    examples: Episodes
    shuffled: Episodes
    _effects: Mapping[Site, Sequence[float]]

    @property
    def head_effects(self) -> pd.DataFrame:
        """Every head's indirect effect with its 95% interval, the strongest first."""
        rows = [(at.layer, at.head, *own, at in self.heads) for at, own in self._effects.items()]
        return pd.DataFrame(rows, columns=["layer", "head", "effect", "low", "high", "selected"])

    def plot(self, ax: Axes | None = None) -> Axes:
        """The heads' indirect effects, with a frame around those of the vector."""
        table, label = self.head_effects, "Rise in the right\nanswer's probability"
        ax = plot_map(list(table["layer"]), list(table["head"]), list(table["effect"]), label, ax)
        rows, columns = (sorted(set(table[name])) for name in ("layer", "head"))
        for head in self.heads:
            corner = columns.index(head.head) - 0.5, rows.index(head.layer) - 0.5
            ax.add_patch(Rectangle(corner, 1, 1, fill=False, linewidth=1.5))
        ax.set_title(literal(f"Indirect effects for {self.target}"), fontsize="medium")
        return ax

    def plot_scores(self, ax: Axes | None = None) -> Axes:
        """Every site's score, and the controls."""
        return super().plot(ax)

    def _headline(self) -> str:
        return f"{super()._headline()}, from {len(self.heads)} head{'s' * (len(self.heads) > 1)}"


@usual_defaults()
def task_vector(
    model: Model,
    task: Task,
    value: Class | str,
    *,
    latent: str | None = None,
    sites: Sites = None,
    mode: str = "patch",
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 128,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> VectorResult:
    """Average a site's activation over one class's episodes, and try it on queries with no context.

    The options are those of `function_vector`, except these.

    Args:
        mode: `"patch"` replaces the activation with the vector, and `"add"` adds it.
        controls: `False`, or some of `"ceiling"` and `"other_vector"`.
    """
    chosen = choose_controls(controls, ("ceiling", _OTHER))
    with borrowed(model, task):
        plan = _plan_for(model, task, split, n_context, n_episodes, seed)
        test = _ZeroShot(Scan(model, plan, metric, select_by), value, latent, sites, mode)

        def means(of: Class) -> SiteVectors:
            found = mean_vectors(model, test.episodes(plan.parts().fit, of), test.plain_sites)
            return {site: found[site].mean(0, keepdim=True).float() for site in test.plain_sites}

        others = {_OTHER: means(test.other)} if _OTHER in chosen and test.other is not None else {}
        return test.result("task_vector", means(test.value), others, chosen)


@usual_defaults()
def function_vector(
    model: Model,
    task: Task,
    value: Class | str,
    *,
    latent: str | None = None,
    n_heads: int | None = None,
    sites: Sites = None,
    mode: str = "add",
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 128,
    metric: MetricOption | None = None,
    select_by: MetricOption | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> FunctionVector:
    """Find the heads that carry one class of a latent, and try their sum with no examples.

    A head's indirect effect is the rise in the right answer's probability when its mean output is
    patched into a prompt with shuffled labels. The vector is the sum of the strongest heads' mean
    outputs, as they write them to the residual stream. Options that are not listed are `probe`'s.

    Args:
        task: The task. Its answers must be class labels or text.
        value: The class, such as a relation's name, or its number. For a mapping of labels, a list.
        latent: Whose class that is, if the task has several such latents.
        n_heads: How many heads to sum. By default it is chosen on validation data, with the site.
        sites: Where to apply the vector: one site or hook name, or a list to sweep. By default, the
            residual stream at every layer.
        mode: `"add"` adds the vector to the activation, and `"patch"` replaces that.
        n_context: The context length of the episodes that the vector is made from. By default the
            middle of the task's range, and for a language model at least 10 if those fit.
        n_episodes: Episodes to average over. The effects are measured on half as many, and
            validation and test take four times as many queries each.
        metric: As in `evaluate`. With `"first_token"`, the heads' effects are also those on the
            answer's first token, as in the paper.
        select_by: The metric by which the site and the number of heads are chosen.
        controls: `False`, or some of `"ceiling"` (the model with examples), `"random_heads"` (as
            many of the remaining heads) and `"other_vector"` (the same heads' means for another
            class). `"no_intervention"` is always reported.
    """
    chosen = choose_controls(controls, ("ceiling", "random_heads", _OTHER))
    with borrowed(model, task):
        plan = _plan_for(model, task, split, n_context, n_episodes, seed)
        test = _ZeroShot(Scan(model, plan, metric, select_by), value, latent, sites, mode)
        fit = plan.parts().fit
        examples = test.episodes(fit, test.value)
        means = _head_means(model, examples, heads := _heads(model, plan, examples))
        most = min(len(heads), max(2, _MOST_OF_THE_HEADS * len(heads)))
        counts = [n for n in _COUNTS if n <= most]
        if n_heads is not None:
            counts = [check_count("n_heads", n_heads, at_most=len(heads))]
        shuffled = test.episodes(fit.apart("shuffled").sized(n_episodes // 2), test.value)
        generator = seeded_generator(seed, "shuffled labels")
        order = torch.rand(shuffled.y_context.shape, generator=generator)
        shuffled = replace(shuffled, y_context=shuffled.y_context.gather(1, order.argsort(dim=1)))
        effects = _indirect_effects(model, test.scan.scorer, shuffled, means)
        ranked, outputs = list(effects), head_outputs(model, examples, means)

        def summed(own: Mapping[Site, Tensor], groups: Sequence[Sequence[Site]]) -> SiteVectors:
            sums = [torch.stack([own[head] for head in group]).sum(0) for group in groups]
            return dict.fromkeys(test.plain_sites, torch.stack(sums).float())

        count, best = test.choose({n: summed(outputs, [ranked[:n]]) for n in counts})
        top, others = ranked[:count], dict[str, SiteVectors]()
        if "random_heads" in chosen and len(rest := ranked[count:]) >= count:
            generator = seeded_generator(seed, "random_heads")
            orders = torch.rand(_RANDOM_DRAWS, len(rest), generator=generator).argsort().tolist()
            others["random_heads"] = summed(outputs, [[rest[n] for n in o[:count]] for o in orders])
        if _OTHER in chosen and test.other is not None:
            rival = test.episodes(fit, test.other)
            written = head_outputs(model, rival, _head_means(model, rival, top))
            others[_OTHER] = summed(written, [top])
        found = test.result("function_vector", summed(outputs, [top]), others, chosen, best)
    examples, shuffled = (
        replace(e, latents={}, factors={}, extras={}) for e in (examples, shuffled)
    )
    return FunctionVector(
        **vars(found), heads=tuple(top), examples=examples, shuffled=shuffled, _effects=effects
    )


class _ZeroShot:
    """Tries vectors for one class of one latent, on queries that have no context.

    Attributes:
        other: Another class that the task draws, if there is one.
    """

    def __init__(
        self, scan: Scan, value: Class | str, latent: str | None, sites: Sites, mode: str
    ) -> None:
        task, self.scan, self._mode = scan.plan.task, scan, mode
        check_has_g(task, "A vector")
        check_count("n_context", scan.plan.n_context)
        check_name("mode", mode, _MODES)
        usable = {n: each for n, each in task.latents.items() if isinstance(each, Categorical)}
        usable = {name: each for name, each in usable.items() if not each.shape} or usable
        if latent is None and len(usable) != 1:
            raise ValueError(
                f"A vector stands for one class of a latent, and {type(task).__name__} has "
                + (f"several: name one of {list(usable)} with latent=." if usable else "none.")
            )
        self._latent = latent = next(iter(usable)) if latent is None else latent
        check_name("latent with one class label", latent, usable)
        self._values = LatentValues.of(task, {latent: usable[latent]})
        self.value = self._values.checked(value)[0].tolist()
        drawn = scan.plan.latents("another class")[latent].tolist()
        self.other = next((each for each in drawn if each != self.value), None)
        self._sites = placed(scan.model, sites, scan.plan.trial().without_context())
        self.plain_sites = plain_sites(self._sites)

    def episodes(self, plan: Plan, value: Class) -> Episodes:
        latents = dict(plan.latents("vectors"))
        latents[self._latent] = latents[self._latent].clone().copy_(torch.tensor(value))
        return plan.episodes_with(latents)

    def choose(
        self, by_count: Mapping[int, SiteVectors]
    ) -> tuple[int, tuple[AnySite, dict[AnySite, float]]]:
        """The best number of heads and site together; among equals, the fewest heads."""
        edits = {
            (count, site): _edits(site, vectors, self._mode)
            for count, vectors in by_count.items()
            for site in self._sites
        }
        (count, site), scores = next(iter(edits)), dict[tuple[int, AnySite], float]()
        if len(edits) > 1:
            queries = self._queries(self.scan.plan.parts().validation)
            (count, site), scores = self.scan.choose(None, queries, edits)
        return count, (site, {at: score for (n, at), score in scores.items() if n == count})

    def result(
        self,
        analysis: str,
        vectors: SiteVectors,
        others: Mapping[str, SiteVectors],
        controls: Sequence[str],
        chosen: tuple[AnySite, Mapping[AnySite, float]] | None = None,
    ) -> VectorResult:
        scan, edits = self.scan, {site: _edits(site, vectors, self._mode) for site in self._sites}

        def control(name: str, trial: Trial, site: AnySite) -> Edits | Outcome | None:
            if name == "ceiling":
                return scan.scorer.unchanged(scan.model, trial.target[: scan.plan.n_episodes])
            return _edits(site, others[name], self._mode) if name in others else None

        def trial_on(part: Plan) -> Trial:
            return Trial(None, self._queries(part), edits)

        offered = {name: partial(control, name) for name in controls}
        found = scan.run(analysis, self._name(self.value), self._sites, trial_on, offered, chosen)
        labels = {_OTHER: f"the vector for {self._name(self.other or 0)}"}
        labels["ceiling"] = f"with {scan.plan.n_context} example{'s' * (scan.plan.n_context != 1)}"
        rows = tuple(replace(row, label=labels.get(row.control)) for row in found._rows)
        fields, firsts = vars(replace(found, _rows=rows)), {at: e[0] for at, e in vectors.items()}
        fingerprint = scan.model.fingerprint()
        return VectorResult(**fields, mode=self._mode, _vectors=firsts, _fingerprint=fingerprint)

    def _queries(self, part: Plan) -> Episodes:
        size = _MORE_WITHOUT_CONTEXT * self.scan.plan.n_episodes
        return self.episodes(part.sized(size), self.value)

    def _name(self, value: Class) -> str:
        return self._values.describe([torch.tensor(value)])


def _edits(site: AnySite, vectors: SiteVectors, mode: str) -> Edits:
    return [Edit(at, vectors[at][:, None], adds=mode == "add") for at in members(site)]


def _plan_for(
    model: Model, task: Task, split: str, n_context: int | None, n_episodes: int, seed: int
) -> Plan:
    """For a language model, as many examples as Todd et al. use, if the lists and it allow that."""
    plan = Plan.of(task, split, n_context, n_episodes, seed)
    if n_context is None and isinstance(task, TextTask) and plan.n_context < _PAPERS_CONTEXT:
        longer = replace(plan, n_context=_PAPERS_CONTEXT)
        with suppress(ValueError):
            if model.prepare(longer.parts().fit.sample()).can_grade:
                return longer
    return plan


def _heads(model: Model, plan: Plan, episodes: Episodes) -> list[Site]:
    if not isinstance(y := plan.task.y, Categorical) or y.shape:
        raise ValueError(
            f"A head's effect is on one answer's probability, but this task's y is {y}. Use "
            "task_vector or patch."
        )
    if plan.n_context < 2:
        raise ValueError("Shuffling labels needs at least two examples. Raise n_context.")
    if check := getattr(model, "_check_head_outputs", None):  # a wrapped model's
        check()
    if not (heads := heads_of(model, episodes)):
        raise ValueError(
            "No blocks.*.attn.hook_z runs in this model, so it has no heads to rank. Use "
            "task_vector, which needs none."
        )
    return plain_sites(placed(model, heads, episodes[:2]))


def _head_means(model: Model, episodes: Episodes, heads: Sequence[Site]) -> dict[Site, Tensor]:
    means = mean_vectors(model, episodes, heads)
    return {head: means[head].mean(0).float() for head in heads}


def _indirect_effects(
    model: Model, scorer: Scorer, episodes: Episodes, means: Mapping[Site, Float[Tensor, " d"]]
) -> dict[Site, Estimate]:
    """The strongest first."""
    is_whole = scorer.is_text and scorer.metric.given != FIRST_TOKEN

    def probability(answers: Answers, rows: Rows) -> Float[Tensor, " batch"]:
        if is_whole:
            return Grades.of(answers).log_prob_ended.exp()[:, 0]
        # A language model's predictions are log probabilities over its whole vocabulary already.
        answers = answers if scorer.is_text else answers.log_softmax(-1)
        return own_prediction(answers, episodes[rows]).exp()[:, 0]

    edits: dict[Site | None, Edits] = {at: [Edit(at, e[None, None])] for at, e in means.items()}
    batch = model.prepare(episodes)
    batch = batch.graded(episodes.y_query, episodes.y_query) if is_whole else batch
    found = run_each(model, scorer.task, batch, {**edits, None: ()}, probability, settle=False)
    groups, effects = units_of(scorer.task, episodes), {}
    for head in means:
        rises = found[head] - found[None]
        outcome = Outcome(Continuous(), rises[:, None], rises, rises, groups)
        effects[head] = Metric("mean").estimate(outcome)
    return dict(sorted(effects.items(), key=lambda item: -item[1].score))
