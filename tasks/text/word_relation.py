"""Verb inflection: a text task whose latent is the relation between two words."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

from .._support.lookup import Lookup
from .._support.options import check_choice
from .relations import OfTexts

RELATIONS = ("copy", "past", "ing")
_PAST_ENDINGS = ("ed", "d")
_MOST_VERBS = 50_000  # each episode sorts them all

Verbs = Int[Tensor, "batch n"]

# Common English verbs. With a space before it, every form is one token of GPT-2's.
_ADD_ED = """
    add allow answer ask attack avoid boil borrow burn call check clean climb collect cook
    count cover cross destroy discuss enjoy enter explain fill finish fix follow help hunt join jump
    kick laugh learn lift listen look mix offer open paint pick play pour pull push reach shout
    start talk touch turn visit wait walk wash watch work
"""
_ADD_D = """
    achieve argue arrive bake believe blame care cause celebrate change chase close compare
    create dance decide describe escape explore hate hope improve include introduce invite joke live
    love measure move prepare produce promise prove provide raise receive reduce refuse remove
    replace save serve share smile solve stare trade use vote wave
"""
_OTHERS = """
    become became becoming, begin began beginning, blow blew blowing, break broke breaking,
    bring brought bringing, build built building, buy bought buying, catch caught catching,
    choose chose choosing, come came coming, dig dug digging, draw drew drawing,
    drink drank drinking, drive drove driving, eat ate eating, fall fell falling,
    feed fed feeding, feel felt feeling, fight fought fighting, find found finding,
    fly flew flying, forget forgot forgetting, give gave giving, grow grew growing,
    hear heard hearing, hide hid hiding, hold held holding, keep kept keeping,
    know knew knowing, lose lost losing, make made making, meet met meeting, pay paid paying,
    ride rode riding, run ran running, sell sold selling, send sent sending,
    shake shook shaking, sing sang singing, sit sat sitting, sleep slept sleeping,
    speak spoke speaking, spend spent spending, stand stood standing, steal stole stealing,
    take took taking, teach taught teaching, tell told telling, think thought thinking,
    throw threw throwing, wear wore wearing, win won winning, write wrote writing
"""

_VERBS = sorted(
    [(verb, verb + "ed", verb + "ing") for verb in _ADD_ED.split()]
    + [(verb, verb + "d", verb[:-1] + "ing") for verb in _ADD_D.split()]
    + [tuple(forms.split()) for forms in _OTHERS.split(",")]
)


class _Verbs(Lookup):
    """Each verb's letters and conjugation, and the relations that are drawn."""

    def __init__(self, verbs: Sequence[Sequence[str]], drawn: Sequence[int]) -> None:
        bases = [forms[0] for forms in verbs]
        alphabet, longest = sorted(set("".join(bases))), max(map(len, bases))
        # Padded with 0 on the left, so that the verbs' endings line up.
        letters = ([1 + alphabet.index(letter) for letter in base] for base in bases)
        self.spellings = torch.tensor([[0] * (longest - len(each)) + each for each in letters])
        pasts = ([*(base + end for end in _PAST_ENDINGS), past] for base, past, _ in verbs)
        self.conjugations = torch.tensor([each.index(each[-1]) for each in pasts])
        self.drawn = torch.tensor(drawn)


class WordRelation(OfTexts):
    """Given a verb, answer with the verb itself, its past or its -ing form.

    The latent `relation` is 0, 1 or 2, in that order. The item factor `conjugation` is 0 if the
    past adds -ed, 1 if it adds -d, and 2 otherwise. x is the verb's letters, and y is an index into
    `labels`. No verb comes twice in an episode, so no answer can be copied from the context. All
    splits have the same verbs.

    Args:
        verbs: Each verb's three forms, such as `("go", "went", "going")`. By default, common
            English verbs whose forms are each one token of GPT-2's.
        relations: Those of `"copy"`, `"past"` and `"ing"` that are drawn. Their numbers stay.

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
        drawn = sorted({RELATIONS.index(check_choice("relation", r, RELATIONS)) for r in relations})
        self._verbs = tuple(_VERBS) if verbs is None else _checked(verbs)
        self._tables = _Verbs(self._verbs, drawn)
        # An iterator is spent by now, and a file holds no array or set.
        if not isinstance(relations, list | tuple):
            relations = tuple(RELATIONS[each] for each in drawn)
        self._as_read = {"verbs": None if verbs is None else self._verbs, "relations": relations[:]}
        self.labels = tuple(form for forms in self._verbs for form in forms)
        self.n_context = n_context
        spellings = self._tables.spellings
        self.latents = {"relation": fl.Categorical(len(RELATIONS))}
        self.class_names = {"relation": RELATIONS}
        self.factors = {"conjugation": fl.Categorical(len(_PAST_ENDINGS) + 1)}
        self.x = fl.Categorical(int(spellings.max()) + 1, shape=spellings.shape[1])
        self.y = fl.Categorical(len(self.labels))

    def texts(self, episodes: fl.Episodes) -> list[list[str]]:
        rows = self._verbs_spelled(episodes.x).tolist()
        return [[self._verbs[verb][0] for verb in row] for row in rows]

    def sample_latents(self, batch: int, draw: fl.Draw) -> fl.Latents:
        drawn = self._tables.on(draw.device).drawn
        return {"relation": drawn[draw.integers(len(drawn), batch)]}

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
        return self._tables.on(x.device).spellings[x]

    def item_factors(self, x: Verbs) -> dict[str, Int[Tensor, "batch n"]]:
        return {"conjugation": self._tables.on(x.device).conjugations[x]}

    def posterior(self, episodes: fl.Episodes) -> fl.Latents:
        """One example settles the relation."""
        shown = episodes.y_context - len(RELATIONS) * self._verbs_spelled(episodes.x_context)
        relations = torch.arange(len(RELATIONS), device=shown.device)
        is_drawn = torch.isin(relations, self._tables.on(shown.device).drawn)
        fits = (shown[..., None] == relations).all(1) & is_drawn
        if not fits.any(-1).all():
            raise ValueError("No one relation explains some of these contexts' labels.")
        return {"relation": fits.float() / fits.sum(-1, keepdim=True)}

    def reference(self, episodes: fl.Episodes) -> Float[Tensor, "batch n_query n_labels"]:
        """The log of the exact posterior predictive."""
        verb = F.one_hot(self._verbs_spelled(episodes.x_query), len(self._verbs))
        relation = self.posterior(episodes)["relation"]
        return (verb[..., None] * relation[:, None, None]).flatten(-2).log()

    def _verbs_spelled(self, x: Int[Tensor, "batch n longest"]) -> Verbs:
        """From x itself, so that it also holds for episodes that were put together by hand."""
        self.x.check_shape("These episodes' x", x, x.shape[:2])
        spellings = self._tables.on(x.device).spellings
        matches = x[..., 0, None] == spellings[:, 0]
        for place in range(1, spellings.shape[1]):
            matches &= x[..., place, None] == spellings[:, place]
        found, verbs = matches.max(-1)
        if not found.all():
            raise ValueError("These episodes hold a verb that this task lacks. Use its own sample.")
        return verbs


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
