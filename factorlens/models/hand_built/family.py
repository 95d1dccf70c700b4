"""The designs by name, each with the truth about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from factorlens.core.checks import check_name
from factorlens.core.episodes import length_range
from factorlens.core.randomness import seeded_generator, usual_defaults
from factorlens.core.site import Joint, Position, Site, as_site, members
from factorlens.core.task import Task
from factorlens.models.hand_built.designs import BY_MECHANISM
from factorlens.models.hand_built.learner import Learner
from factorlens.models.wrapped.model import WrappedModel, wrap

_DESIGNS = {
    make.__name__: (mechanism, make)
    for mechanism, designs in BY_MECHANISM.items()
    for make in designs
}


@dataclass(frozen=True, eq=False)
class HandBuilt:
    """A learner whose mechanism is known, as `hand_built` returns it.

    Attributes:
        name: Its name in `list_hand_built`.
        description: How it works, in one sentence.
        model: The learner, as `wrap` returns it.
        task: The task that it was built for.
        latent: The latent that `mechanism` and `sites` are about, such as `"w"` or `"w[0]"`.
        mechanism: `"summary"`, `"evidence"`, `"examples"` or `"ignored"`.
        sites: Where the latent is held and the answer is made from it, for episodes with one
            query. Sites at one hook hold it together, and each hook is enough alone. There are
            none for `"examples"` and `"ignored"`.
    """

    name: str
    description: str
    model: WrappedModel = field(repr=False)
    task: Task
    latent: str
    mechanism: str
    sites: tuple[Site, ...]
    _indices: Mapping[str, range] = field(repr=False)

    def accepts(self, site: str | Site | Joint | None) -> bool:
        """Whether every token of a site is among the tokens of `sites` at the same hook.

        Token indices count in an episode of the task's own length with one query. `None`, for a
        method that found no site, is never accepted.
        """
        accepted = {token for each in self.sites for token in self._tokens(each)}
        found = [] if site is None else [self._tokens(each) for each in members(as_site(site))]
        return bool(found) and all(tokens and tokens <= accepted for tokens in found)

    def _tokens(self, site: Site) -> set[tuple[str, int | None, int]]:
        position = "query" if site.position in (None, "readout") else site.position
        if isinstance(position, str):
            return {(site.hook, site.head, index) for index in self._indices[position]}
        indices = position if isinstance(position, tuple) else (position or 0,)
        length = self._indices["query"].stop
        return {(site.hook, site.head, index + length * (index < 0)) for index in indices}


def list_hand_built() -> list[str]:
    """The names that `hand_built` knows, grouped by mechanism."""
    return list(_DESIGNS)


@usual_defaults()
def hand_built(name: str, *, seed: int = 0) -> HandBuilt:
    """Build a small in-context learner whose mechanism is known, to test a method against.

    | Mechanism | The answer is made from |
    |---|---|
    | `"summary"` | A fixed number of tokens, which hold the latent or enough to compute it |
    | `"evidence"` | A share of the latent that was computed on each example's token |
    | `"examples"` | The examples as they came, even if a copy of the latent can be decoded |
    | `"ignored"` | Nothing that follows the latent, even if a copy of it can be decoded |

    Nothing is trained. Each block is a formula that reads and writes the residual stream, and
    blocks share nothing else. The hooks are `blocks.N.hook_resid_post` and, unless the description
    says otherwise, `hook_embed`, all `[batch, pos, d]`. The tokens are perhaps a start token, the
    examples, perhaps separators, and the queries. Start tokens and separators have no role, and
    a start token may read later tokens. Any context length and number of queries will do.

    Args:
        name: One of `list_hand_built()`.
        seed: Fixes the stream's random basis and origin. Answers change only by rounding.
    """
    check_name("hand-built learner", name, _DESIGNS)
    mechanism, make = _DESIGNS[name]
    design = make()
    model = wrap(
        Learner(design, seeded_generator(seed, "hand built", name)).eval(),
        design.task,
        to_tokens=design.to_tokens,
        to_predictions=lambda answers: answers,
        positions=design.positions,
    )
    # Tokens without a role count from the nearer end, which holds at every context length.
    separators = tuple(range(-1 - design.separators, -1))
    unnamed: dict[str, Position] = {"start": 0, "separator": separators if separators[1:] else -2}
    sites = tuple(
        Site(f"blocks.{block}.hook_resid_post", unnamed.get(tokens, tokens))
        for block, tokens in design.held
    )
    indices = design.indices(length_range(design.task.n_context)[-1], 1)
    task, description = design.task, make.__doc__ or ""
    return HandBuilt(name, description, model, task, design.latent, mechanism, sites, indices)
