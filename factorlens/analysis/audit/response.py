"""Do a model's answers follow a latent at all? `decide.responds` judges what this measures."""

from factorlens.analysis.audit.decide import LEAST_MOVEMENT, LEAST_RESPONSE, Use, clears, responds
from factorlens.analysis.audit.measure import MORE_IF_OPEN
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.plan import Pairing, Plan
from factorlens.analysis.engine.scorers import answers_differ


def measure_response(test: Contrast, pairing: Pairing, plan: Plan) -> Use:
    """If these pairs leave it open, it draws more than the plan has."""
    scorer, (base, _, target) = test.scorer, test.drawn
    # A model's own free text is no label, so it cannot stand for the right answer.
    is_spurious = not (scorer.is_text or answers_differ(scorer.task, base, target).any())
    is_spurious &= any(not each.equal(base.latents[name]) for name, each in target.latents.items())

    def on(pairs: Contrast) -> Use:
        movement = pairs.movement()
        return Use(movement if is_spurious else pairs.following(), movement, is_spurious)

    use, least = on(test), LEAST_MOVEMENT if is_spurious else LEAST_RESPONSE
    if clears(use.response.interval, least) or responds(use) is False:
        return use
    more = plan.apart("response").sized(MORE_IF_OPEN * plan.n_episodes)
    return on(Contrast(test.model, scorer, pairing.draw(more)))


def why_no_response(test: Contrast, pairing: Pairing, plan: Plan) -> str | None:
    """The reason, if there is no response to explain."""
    use = measure_response(test, pairing, plan)
    if responds(use):
        return None
    if use.response.high < (LEAST_MOVEMENT if use.is_spurious else LEAST_RESPONSE):
        return "the model's answers do not follow it"
    return "it is open whether the model's answers follow it, which a larger n_episodes may settle"
