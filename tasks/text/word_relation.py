"""Verb inflection: a text task whose latent is the relation between two words."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.device_tables import on_device
from .._support.options import check_choice
from .pair_plot import draw_pairs
from .verbs import VERBS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RELATIONS = ("copy", "past", "ing")
_PAST_ENDINGS = ("ed", "d")
_MOST_VERBS = 50_000  # each episode sorts them all

Verbs = Int[Tensor, "batch n"]


class _Tables(NamedTuple):
    spellings: Int[Tensor, "n_verbs longest"]
    conjugations: Int[Tensor, " n_verbs"]
    drawn: Int[Tensor, " n_relations"]


class WordRelation(fl.Task):
    """Given a verb, answer with the verb itself, its past or its -ing form.

    The latent `relation` is 0, 1 or 2, in that order. The item factor `conjugation` is 0 if the
    past adds -ed, 1 if it adds -d, and 2 otherwise. x is the verb's letters, and y is an index into
    `labels`. No verb comes twice in an episode, so no answer can be copied from the context. All
    splits have the same verbs.

    Args:
        verbs: Each verb's three forms, such as `("go", "went", "going")`. By default, common
            English verbs whose forms are each one token of GPT-2's.
        relations: Those of `"copy"`, `"past"` and `"ing"` that are drawn. Their numbers stay.
        n_context: The context length, or the shortest and the longest.

    Attributes:
        labels: The word of each class of y: every form of every verb.
    """

    reference_name = "Bayes"

    def __init__(
        self,
        *,
        verbs: Iterable[Sequence[str]] | None = None,
        relations: Sequence[str] = RELATIONS,
        n_context: fl.ContextLength = 5,
    ) -> None:
        if isinstance(relations, str) or not relations:
            raise ValueError(f"relations must list some of {RELATIONS}, got {relations!r}.")
        self._drawn = tuple(
            sorted({RELATIONS.index(check_choice("relation", r, RELATIONS)) for r in relations})
        )
        self._verbs = VERBS if verbs is None else _checked(verbs)
        self.labels = tuple(form for forms in self._verbs for form in forms)
        self.n_context = n_context
        spellings = self._tables(torch.device("cpu")).spellings
        self.latents = {"relation": fl.Categorical(len(RELATIONS))}
        self.class_names = {"relation": RELATIONS}
        self.factors = {"conjugation": fl.Categorical(len(_PAST_ENDINGS) + 1)}
        self.x = fl.Categorical(int(spellings.max()) + 1, shape=spellings.shape[1])
        self.y = fl.Categorical(len(self.labels))

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        """Each episode's verbs, the context's and then the queries'."""
        rows = self._verbs_spelled(episodes.x).tolist()
        return [[self._verbs[verb][0] for verb in row] for row in rows]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        return {"relation": self._tables(draw.device).drawn[draw.integers(len(self._drawn), batch)]}

    def sample_examples(
        self, batch: int, n_context: int, n_query: int, latents: fl.Latents, draw: fl.Draw
    ) -> tuple[Verbs, Int[Tensor, "batch n"]]:
        if n_context + n_query > len(self._verbs):
            raise ValueError(
                f"{n_context} examples and {n_query} queries need as many different verbs, but "
                f"there are {len(self._verbs)}. Use fewer, or pass more verbs=."
            )
        x = draw.uniform(batch, len(self._verbs)).argsort(dim=1)[:, : n_context + n_query]
        return x, self.g(x, latents)

    def g(self, x: Verbs, latents: fl.Latents) -> Int[Tensor, "batch n"]:
        """The labels of verbs that are given by their numbers."""
        return len(RELATIONS) * x + latents["relation"][:, None]

    def render(self, x: Verbs, draw: fl.Draw) -> Int[Tensor, "batch n longest"]:
        return self._tables(x.device).spellings[x]

    def item_factors(self, x: Verbs) -> dict[str, Int[Tensor, "batch n"]]:
        return {"conjugation": self._tables(x.device).conjugations[x]}

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """One example settles the relation."""
        shown = episodes.y_context - len(RELATIONS) * self._verbs_spelled(episodes.x_context)
        relations = torch.arange(len(RELATIONS), device=shown.device)
        is_drawn = torch.isin(relations, self._tables(shown.device).drawn)
        fits = (shown[..., None] == relations).all(1) & is_drawn
        if not fits.any(-1).all():
            raise ValueError("No one relation explains some of these contexts' labels.")
        return {"relation": fits.float() / fits.sum(-1, keepdim=True)}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the exact posterior predictive."""
        verb = F.one_hot(self._verbs_spelled(episodes.x_query), len(self._verbs))
        relation = self.posterior(episodes)["relation"]
        return (verb[..., None] * relation[:, None, None]).flatten(-2).log()

    def context_free(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        return self.reference(episodes.without_context())

    def draw_episode(self, episode: fl.Episodes, ax: "Axes") -> None:
        draw_pairs(self.texts(episode)[0], self.labels, episode, ax)

    def _check_declaration(self) -> None:
        # An iterator is spent by now, and a file holds no array or set.
        if self._options.get("verbs") is not None:
            self._options["verbs"] = self._verbs
        if not isinstance(self._options.get("relations", ()), list | tuple):
            self._options["relations"] = tuple(RELATIONS[each] for each in self._drawn)
        super()._check_declaration()

    def _verbs_spelled(self, x: Int[Tensor, "batch n longest"]) -> Verbs:
        """From x itself, so that it also holds for episodes that were put together by hand."""
        self.x.check_shape("These episodes' x", x, x.shape[:2])
        spellings = self._tables(x.device).spellings
        matches = x[..., 0, None] == spellings[:, 0]
        for place in range(1, spellings.shape[1]):
            matches &= x[..., place, None] == spellings[:, place]
        found, verbs = matches.max(-1)
        if not found.all():
            raise ValueError("These episodes hold a verb that this task lacks. Use its own sample.")
        return verbs

    def _tables(self, device: torch.device) -> _Tables:
        return on_device(_make_tables, device, self._verbs, self._drawn)


def _checked(given: Iterable[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    verbs = list(itertools.islice(given, _MOST_VERBS + 1))
    for forms in verbs:
        is_triple = not isinstance(forms, str) and len(forms) == len(RELATIONS)
        if not is_triple or not all(isinstance(form, str) and form.strip() for form in forms):
            raise ValueError(
                f"Each of verbs needs three forms, such as ('go', 'went', 'going'); got {forms!r}."
            )
    if not 2 <= len(verbs) <= _MOST_VERBS:
        raise ValueError(f"verbs needs at least two verbs, and at most {_MOST_VERBS:,}.")
    word, count = Counter(form for forms in verbs for form in forms).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{word!r} is among the verbs' forms {count} times, so it would be several labels. "
            "Leave such verbs out."
        )
    return tuple(tuple(map(str, forms)) for forms in verbs)


def _make_tables(verbs: tuple[tuple[str, ...], ...], drawn: tuple[int, ...]) -> _Tables:
    bases = [forms[0] for forms in verbs]
    alphabet, longest = sorted(set("".join(bases))), max(map(len, bases))
    # Padded with 0 on the left, so that the verbs' endings line up.
    spellings = [
        [0] * (longest - len(base)) + [1 + alphabet.index(letter) for letter in base]
        for base in bases
    ]
    conjugations = [
        [*(base + ending for ending in _PAST_ENDINGS), past].index(past) for base, past, _ in verbs
    ]
    return _Tables(torch.tensor(spellings), torch.tensor(conjugations), torch.tensor(drawn))
