"""What an audit found of one latent."""

from dataclasses import dataclass

from factorlens.analysis.alignment.result import DASResult
from factorlens.analysis.alignment.subspace import Subspace
from factorlens.analysis.audit.mechanism import Mechanism, clears
from factorlens.analysis.audit.reading import untrained_scores
from factorlens.analysis.audit.swaps import COPY_CONTROL
from factorlens.analysis.interventions.effect_map import EffectMap
from factorlens.analysis.probing.result import ProbeResult
from factorlens.core.site import Site, members

FINDINGS = ("decodable", "learned", "used", "isolated")
ISOLATED_EFFECT = 0.8
OUTDATED = (
    "This audit is from factorlens 0.1.0, whose `used` was also true of models that go back to "
    "the examples. Run it again to get the mechanism."
)

_LEAST_HARM_OF_COPYING = 0.05  # of the ceiling


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Verdict:
    """What an audit found of one latent. `None` means inconclusive, or that it does not apply.

    Attributes:
        name: The latent, or its component.
        mechanism: `"summary"` if a few tokens hold it and the answer is made from them;
            `"evidence"` if each example's token holds a computed share, and the answer gathers
            those; `"examples"` if the answers follow it, but the query goes back to the examples;
            `"ignored"` if they do not follow it.
        decodable: A linear probe reads it clearly better than it reads shuffled labels.
        learned: The probe also beats untrained copies of the model, by more than one more copy
            would. The copies are the same for every seed of the audit. It is `None` where the
            probe's interval holds both their score and the threshold.
        used: The mechanism is `"summary"` or `"evidence"`.
        isolated: It is used, and a subspace swaps it even when the source differs in every latent.
        sites: All that hold a used latent together, the one that matters most first.
        sentence: The mechanism and its evidence, in one sentence.
        text: All the findings in plain sentences.
        response: How much of the right change of the answer the model makes when the latent truly
            changes, with the ends of its interval. Without any, the attributes after `probe` are
            `None`.
        probe: The probe's result, with the Bayes ceiling among its controls where there is one.
            The untrained copies are the controls `untrained_1`, `untrained_2` and so on.
        trace: Where the answer's dependence on it flows.
        write: What writing another value does. Without a summary, the selected site is the best
            among the examples' tokens.
        das: The search on pairs that differ in this latent: at `sites` or, without any, where the
            trace points. Its isolation control is the next attribute.
        isolation: The search on pairs that differ in all latents, if there are others.
    """

    name: str
    mechanism: Mechanism | None = None
    decodable: bool | None
    learned: bool | None
    used: bool | None
    isolated: bool | None
    sites: tuple[Site, ...] = ()
    sentence: str = OUTDATED
    text: str
    response: tuple[float, float, float] | None
    probe: ProbeResult | None
    trace: EffectMap | None = None
    write: EffectMap | None = None
    das: DASResult | None
    isolation: DASResult | None

    @property
    def subspace(self) -> Subspace | None:
        """Where a used latent is kept. An isolated one has the more exact fit of `isolation`."""
        found = (self.isolation if self.isolated else self.das) if self.used else None
        return None if found is None else found.subspace

    @property
    def site(self) -> Site | None:
        """The first of `sites` or, for a latent that is only decodable, the probe's."""
        found = self.subspace or (self.probe if self.decodable else None)
        return members(found.site)[0] if found and found.site else None

    @property
    def rank(self) -> int | None:
        """The smallest sufficient rank that was tried. Those are mostly powers of two."""
        return self.subspace.rank if self.subspace else None

    def _words(self) -> list[str]:
        """Each finding for a table, which tells an open one from one that does not apply."""
        applies = (
            self.probe,
            self.probe and untrained_scores(self.probe),
            self.das,
            self.isolation,
        )
        words = {True: "yes", False: "no"}
        return [
            words.get(getattr(self, name), "open" if evidence else "n/a")
            for name, evidence in zip(FINDINGS, applies, strict=True)
        ]

    def _mechanism_word(self) -> str:
        return self.mechanism or ("open" if self.trace else "n/a")

    def __repr__(self) -> str:
        notice = f" {OUTDATED}" if self.sentence == OUTDATED else ""
        findings = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("mechanism", *FINDINGS))
        return f"Verdict({self.name!r}, {findings})\n{self.text}{notice}"


def is_isolated(result: DASResult) -> bool | None:
    """It is open where taking the other latents along would do nearly as well."""
    isolated = clears(result.effect_interval, ISOLATED_EFFECT)
    copying, ceiling = result.controls[COPY_CONTROL], result.controls["ceiling"]
    can_tell = ceiling - copying >= _LEAST_HARM_OF_COPYING * ceiling
    beats_copying = can_tell and result.score >= (copying + ceiling) / 2
    return None if isolated and not beats_copying else isolated
