"""The mean activation over one class's episodes, as a stand-in for their examples."""

from factorlens.analysis.passes import borrowed, mean_vectors
from factorlens.analysis.result import Controls, choose_controls
from factorlens.analysis.scoring import Metric
from factorlens.analysis.vectors.result import VectorResult
from factorlens.analysis.vectors.trial import OTHER, Aim, BySite, ZeroShotTrial, plan_for
from factorlens.core.protocol import Model
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import Sites, plain_sites
from factorlens.core.task import Task


@usual_defaults()
def task_vector(
    model: Model,
    task: Task,
    value: int | str,
    *,
    latent: str | None = None,
    sites: Sites = None,
    mode: str = "patch",
    split: str = "test",
    n_context: int | None = None,
    n_episodes: int = 128,
    metric: Metric | None = None,
    select_by: Metric | None = None,
    controls: Controls = True,
    seed: int = 0,
) -> VectorResult:
    """Average a site's activation over one class's episodes, and try it on queries with no context.

    The options are those of `function_vector`, except these.

    Args:
        mode: `"patch"` replaces the activation with the vector, and `"add"` adds it.
        controls: `False`, or some of `"ceiling"` and `"other_vector"`.
    """
    plan = plan_for(model, task, split, n_context, n_episodes, seed)
    aim, chosen = Aim.of(task, value, latent), choose_controls(controls, ("ceiling", OTHER))
    with borrowed(model, task):
        trial = ZeroShotTrial.of(model, aim, plan, sites, mode, metric, select_by)

        def means(of: Aim) -> BySite:
            found = mean_vectors(model, of.episodes(trial.plans.fit), plain_sites(trial.sites))
            return {site: each.mean(0, keepdim=True).float() for site, each in found.items()}

        vectors, other = means(aim), aim.other(plan) if OTHER in chosen else None
        changes = {site: trial.change(site, vectors) for site in trial.sites}
        best = trial.sweep.choose(
            trial.sites, lambda judge: judge.without_context(model, trial.validation, changes)
        )
        others = {OTHER: means(other)} if other else {}
        return VectorResult(
            **trial.fields("task_vector", vectors, best, others, chosen, other, seed)
        )
