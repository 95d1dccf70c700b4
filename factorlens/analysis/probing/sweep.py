"""Probing several targets at several sites, and their controls, with one pass over the episodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from factorlens.analysis.engine.hooks import full_precision, untrained_copy
from factorlens.analysis.engine.intervals import Statistic
from factorlens.analysis.engine.labels import Labels
from factorlens.analysis.engine.metrics import Metric, MetricOption, Outcome, estimates
from factorlens.analysis.engine.plan import Plan, ThreeWaySplit
from factorlens.analysis.engine.positions import Vectors
from factorlens.analysis.engine.result import Row
from factorlens.analysis.engine.runner import BATCH_SIZE, collect
from factorlens.analysis.engine.scan import best_index, selected_rows
from factorlens.analysis.engine.user_metrics import Predictions
from factorlens.analysis.probing.principal_axes import CHUNK, MatrixView
from factorlens.analysis.probing.readouts import (
    RIDGE_PENALTIES,
    EstimatorReadouts,
    LinearReadouts,
    Readout,
    check_estimator,
)
from factorlens.analysis.probing.samples import (
    Ids,
    Items,
    Labelled,
    Samples,
    TooFewPrefixesError,
    held_apart,
)
from factorlens.core.checks import check_memory
from factorlens.core.episodes import Episodes
from factorlens.core.pool import PoolPosterior
from factorlens.core.protocol import Model
from factorlens.core.randomness import seeded_generator
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import AnySite
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, LatentPart, Latents, Variable
from factorlens.report.text import MODEL_ROW

SitesByTarget = Mapping[Labelled, Sequence[AnySite]]

_LABELS = {"bayes": "Bayes ceiling", "next_token": "next-token probabilities"}
_MOST_NUMBERS_DRAWN = 2**15
_NEARLY_PERFECT = 0.005  # the share of the variance that may be left
_ROUNDING = 1e-5  # of the values' size


@dataclass(eq=False)
class Question:
    """One target at one site, with what has been found out about it so far.

    Attributes:
        samples: Questions at one site that have this same object share the work on the features.
        scores: Those of the model and the controls on test data, still to be resampled.
        picture: For a belief, some exact ones beside what the readout makes of them.
    """

    name: str
    variable: Variable
    labels: ThreeWaySplit[Labels]
    samples: ThreeWaySplit[Samples]
    site: AnySite | None = None
    readout: Readout = field(init=False)
    validation: dict[str, float] = field(default_factory=dict)
    scores: dict[str, Statistic] = field(default_factory=dict)
    picture: Float[Tensor, "exact_and_decoded n ..."] | None = None

    @property
    def seen_ids(self) -> Ids | None:
        seen = [each.ids for each in self.samples[:2] if each.ids is not None]
        return torch.cat(seen).unique() if seen else None


@dataclass(frozen=True)
class Prober:
    """Fits and scores readouts, with the options of one call.

    Attributes:
        is_one_sample: Whether the three parts are a random split of the same rows.
        skips_sites: Whether to leave out a site with too few prefixes, and not to raise.
    """

    controls: Sequence[str]
    seed: int
    estimator: Any = None
    metric: MetricOption | None = None
    select_by: MetricOption | None = None
    is_one_sample: bool = False
    skips_sites: bool = False

    def check(self, variable: Variable) -> None:
        check_estimator(self.estimator, variable)
        for each in (self.metric, self.select_by):
            Metric.of("probe", variable, each)

    def reported(self, question: Question) -> Metric:
        return Metric.of("probe", question.variable, self.metric)

    def fit(
        self,
        control: str,
        questions: Iterable[Question],
        vectors_for: Callable[[Question], Iterable[Vectors]],
    ) -> None:
        """Score a readout of these vectors as the model's or, if it is wanted, as a control's."""
        if control not in (MODEL_ROW, *self.controls):
            return
        alike: dict[object, list[Question]] = defaultdict(list)
        for each in questions:
            alike[each.site, id(each.samples)].append(each)
        for own in alike.values():
            features = map(Samples.features, own[0].samples, vectors_for(own[0]))
            self._fit_alike(control, own, *features)

    @full_precision()
    def _fit_alike(
        self,
        control: str,
        questions: Sequence[Question],
        fit: MatrixView,
        validation: MatrixView,
        test: MatrixView,
    ) -> None:
        fitter: LinearReadouts | EstimatorReadouts
        if self.estimator is None:
            fitter = LinearReadouts(fit, validation, [test] if self.is_one_sample else [])
        else:
            fitter = EstimatorReadouts(fit, validation, self.estimator, self.seed)
        for each in questions:
            variable, labels = each.variable, each.labels
            if (labels.fit == labels.fit[0]).all():
                raise ValueError(f"{each.name} never varies, so there is nothing to decode.")
            if control == "shuffled_labels":
                order = seeded_generator(self.seed, control)
                shuffled = (part[torch.randperm(len(part), generator=order)] for part in labels)
                labels = ThreeWaySplit(*shuffled)
            readout = fitter.fit(variable, labels.fit, labels.validation)
            tried, answers = (readout.read_rows(x, labels.fit.dtype) for x in (validation, test))
            checked = outcome_of(variable, tried, labels.validation, each.samples.validation.groups)
            each.validation[control] = Metric.of("probe", variable, self.select_by).score(checked)
            each.scores[control] = self.statistic(each, answers, labels.test)
            if control == MODEL_ROW:
                each.readout = readout

    def statistic(self, question: Question, answers: Predictions, labels: Labels) -> Statistic:
        outcome = outcome_of(question.variable, answers, labels, question.samples.test.groups)
        return self.reported(question).statistic(outcome)

    def answer_constant(self, question: Question) -> None:
        if "constant" in self.controls:
            fit, _, test = question.labels
            answers = constant_answers(question.variable, fit, len(test))
            question.scores["constant"] = self.statistic(question, answers, test)

    def best(self, questions: Sequence[Question]) -> Question:
        chooser = Metric.of("probe", questions[0].variable, self.select_by)
        return questions[best_index((each.validation[MODEL_ROW] for each in questions), chooser)]

    def rows(self, by_target: Collection[Sequence[Question]]) -> list[list[Row]]:
        """For each target, its sites' rows and then the controls at the best site."""
        found = estimates(
            {(q, name): each for own in by_target for q in own for name, each in q.scores.items()}
        )

        def row(question: Question, name: str) -> Row:
            score, checked = found[question, name], question.validation.get(name)
            return Row(name, *score, question.site, validation=checked, label=_LABELS.get(name))

        def rows_of(own: Sequence[Question]) -> list[Row]:
            best = self.best(own)
            controls = [row(best, name) for name in self.controls if name in best.scores]
            return selected_rows([row(each, MODEL_ROW) for each in own], own.index(best), controls)

        return list(map(rows_of, by_target))

    def working_bytes(self, n_rows: int, d: int, variables: Sequence[Variable]) -> int:
        """Roughly what `fit` needs besides the features, for so many rows in all parts."""
        n_fit, n_scored = n_rows * 3 // 5, n_rows // 4  # the most that any way of splitting gives
        scoring = 12 * n_scored * max(variable.width for variable in variables)
        if self.estimator is not None:  # ours in float64, and the estimator's own
            return scoring + 16 * n_rows * d + 16 * d * d
        rank, chunk = min(n_fit, d), min(n_fit, CHUNK)
        axes = 8 * (2 * rank * rank + rank * d + 2 * chunk * d)
        widths = [each.width for each in variables if not isinstance(each, Categorical)]
        paths = 8 * len(RIDGE_PENALTIES) * (d + chunk) * max(widths, default=0)
        is_whitened = len(widths) < len(variables)
        return scoring + axes + paths + is_whitened * 4 * n_fit * rank


def sweep(
    model: Model, plan: Plan, sites: SitesByTarget, prober: Prober, ablation: str | None
) -> dict[Labelled, list[Question]]:
    """Each target's questions, answered. Only that at its best site has controls."""
    plans, task = plan.parts(), plan.task
    episodes = plans.map(Plan.sample)
    data = {target: ThreeWaySplit(*map(target.on, plans, episodes)) for target in sites}
    samples: dict[object, ThreeWaySplit[Samples]] = {}
    questions = {t: _questions(model, t, data[t], sites[t], prober, samples) for t in sites}
    everywhere = [each for own in questions.values() for each in own]

    def collected(own: Model, asked: Iterable[Question]) -> Callable[[Question], list[Vectors]]:
        wanted = list(dict.fromkeys(each.site for each in asked if each.site))
        parts: list[Any] = [activations(own, each, wanted, ablation) for each in episodes]
        return lambda question: [each[question.site] for each in parts]

    vectors = collected(model, everywhere)
    prober.fit(MODEL_ROW, everywhere, vectors)
    best = {prober.best(own): target for target, own in questions.items()}
    items = {q: target.items_at(model, cast(AnySite, q.site)) for q, target in best.items()}
    beliefs = [question for question, target in best.items() if target.kind == "belief"]
    for each in beliefs:
        each.picture = _picture(each, vectors(each)[2])
    prober.fit("shuffled_labels", best, vectors)
    del vectors  # before the controls' are made

    for fresh in untrained_copy(model, plan.seed) if "untrained" in prober.controls else ():
        prober.fit("untrained", best, collected(fresh, best))
    prober.fit("raw_input", best, lambda q: [each.raw_inputs(items[q]) for each in data[best[q]]])
    prober.fit("next_token", beliefs, lambda q: [_next_token(task, e, items[q]) for e in episodes])
    latents = {q: t.part for q, t in best.items() if t.part and t.kind == "latent"}
    if "bayes" in prober.controls and latents:
        for each, means in _posteriors(plans.test, episodes.test, latents).items():
            answers = each.samples.test.of(means.repeat_interleave(len(items[each]), dim=0))
            each.scores["bayes"] = prober.statistic(each, answers, each.labels.test)
    for each in best:
        prober.answer_constant(each)
    return questions


def _questions(
    model: Model,
    target: Labelled,
    data: ThreeWaySplit[Labelled],
    sites: Sequence[AnySite],
    prober: Prober,
    shared: dict[object, ThreeWaySplit[Samples]],
) -> list[Question]:
    """Targets of one kind have the same samples wherever the tokens are the same items'."""
    variable, questions = Labelled.variable(*data), list[Question]()
    for site in sites:
        items = target.items_at(model, site)
        key = (target.kind if target.per_item else "episode", *items.tolist())
        if key not in shared:
            drawn = ThreeWaySplit(*(each.samples(items) for each in data))
            try:
                shared[key] = held_apart(drawn, target.kind, prober.seed)
            except TooFewPrefixesError:
                if prober.skips_sites and (questions or site != sites[-1]):
                    continue
                raise
        labels = map(Samples.of, shared[key], (each.labels_at(items) for each in data))
        name = f"The target {target.name!r}"
        questions.append(Question(name, variable, ThreeWaySplit(*labels), shared[key], site))
    return questions


def activations(
    model: Model, episodes: Episodes, sites: Sequence[AnySite], ablation: str | None
) -> dict[AnySite, Vectors]:
    with nullcontext() if ablation is None else model.ablate_attention(ablation):
        return collect(model, episodes, sites)


def outcome_of(variable: Variable, answers: Predictions, labels: Labels, groups: Ids) -> Outcome:
    return Outcome(variable, answers, labels, variable.score(answers, labels), groups)


def constant_answers(variable: Variable, labels: Labels, n_rows: int) -> Predictions:
    """The mean, or the log of each class's share."""
    mean = variable.encode(labels).mean(0)
    return (mean.log() if isinstance(variable, Categorical) else mean).expand(n_rows, -1)


def check_room(
    model: Model, plan: Plan, sites: SitesByTarget, prober: Prober, ablation: str | None
) -> None:
    """Refuse a sweep that cannot fit, judging by the targets' trial episodes."""
    trial, n_episodes = next(iter(sites)).episodes, sum(each.n_episodes for each in plan.parts())
    distinct = list(dict.fromkeys(site for own in sites.values() for site in own))
    vectors = activations(model, trial, distinct, ablation)
    named = (*trial.latents.values(), *trial.factors.values(), *trial.extras.values())
    tensors = (trial.x, trial.y, *named, *vectors.values())
    kept, working = sum(each[0].nbytes for each in tensors if isinstance(each, Tensor)), 0
    for site in distinct:
        k, d = vectors[site].shape[1:]
        targets = [target for target, own in sites.items() if site in own]
        variables = [each.variable() for each in targets]
        # Each sample's labels and group, and the terms that its interval is made of.
        kept += k * (8 + sum(8 * variable.size for variable in variables))
        working = max(working, prober.working_bytes(n_episodes * k, d, variables))
        for each in targets if "raw_input" in prober.controls else ():
            raw = each.raw_inputs(each.items_at(model, site))[0]
            fitting = prober.working_bytes(n_episodes * k, raw.shape[1], variables)
            working = max(working, n_episodes * raw.nbytes + fitting)
    check_memory(
        f"Probing {len(vectors)} site{'s' * (len(vectors) > 1)} with "
        f"n_episodes={plan.n_episodes:,}",
        n_episodes * kept + working,
        "Lower n_episodes, or choose fewer sites or positions.",
    )


def _picture(question: Question, vectors: Vectors) -> Float[Tensor, "exact_and_decoded n ..."]:
    exact, features = question.labels.test, question.samples.test.features(vectors)
    decoded = question.readout.read_rows(features, exact.dtype).reshape(exact.shape)
    n_drawn = max(64, _MOST_NUMBERS_DRAWN // exact[0].numel())
    return torch.stack([exact[:n_drawn], decoded[:n_drawn]])


def _next_token(task: Task, episodes: Episodes, items: Items) -> Vectors:
    assert isinstance(task, SequenceTask)
    return torch.cat([task.predictive(each)[:, items] for each in episodes.x.split(BATCH_SIZE)])


def _posteriors(
    plan: Plan, episodes: Episodes, parts: Mapping[Question, LatentPart]
) -> dict[Question, Predictions]:
    """The Bayes ceiling's answers for the plan's episodes, where they are known."""
    task, pieces = plan.task, defaultdict(list)
    for batch in episodes.batches(BATCH_SIZE):
        offered = task.posterior(batch)
        for question, part in parts.items():
            if (posterior := offered.get(part.name)) is None:
                continue
            whole = task.latents[part.name]
            classes = (whole.n_classes,) if isinstance(whole, Categorical) else ()
            if posterior.shape != (shape := (*batch.latents[part.name].shape, *classes)):
                raise ValueError(
                    f"The task's posterior for {part.name!r} has shape {list(posterior.shape)}, "
                    f"but needs {list(shape)}."
                )
            pieces[question].append(part.select(posterior).reshape(len(batch), -1))
    answers = {}
    for question, own in pieces.items():
        means: Predictions | None = torch.cat(own)
        if task._are_of_pool(episodes):
            means = _over_pool(plan, episodes, parts[question], torch.cat(own))
        if means is not None:
            answers[question] = means.log() if isinstance(question.variable, Categorical) else means
    return answers


def _over_pool(
    plan: Plan, episodes: Episodes, part: LatentPart, of_task: Predictions
) -> Predictions | None:
    """The task's posterior takes every latent to be possible, so on a pool a probe can beat it."""

    def encode(latents: Latents) -> Predictions:
        assert isinstance(part.variable, Variable)
        return part.variable.encode(part.select(latents[part.name]))

    posterior, truth = PoolPosterior.of(plan.task), encode(episodes.latents)
    if posterior.is_affordable(episodes):
        x = plan.drawn_inputs(episodes)[:, : plan.n_context]
        means = posterior.mean_of(encode(posterior.pool.latents), x, episodes.y_context)
        if not posterior.doubt or _is_unbeatable(means, truth):
            return means
    return of_task if _is_unbeatable(of_task, truth) else None


def _is_unbeatable(means: Predictions, truth: Predictions) -> bool:
    """Then they are a ceiling, whatever the likelihood."""
    errors, rounding = (means - truth).square().mean(0), _ROUNDING**2 * truth.square().mean(0)
    return bool((errors <= _NEARLY_PERFECT * truth.var(0) + rounding + _ROUNDING**4).all())
