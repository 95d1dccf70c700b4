"""A model's tokens at each swept hook, in groups: named by their roles, or found by trying."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from factorlens.analysis.das.fitting import Frame
from factorlens.analysis.engine.hooks import checked_sites, hooked, placed, shapes_at
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.engine.positions import Activation, MovingSite
from factorlens.analysis.engine.runner import collect
from factorlens.core.batch import NO_ITEM, Batch, Location, NoSuchRoleError, Rows
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import (
    ALL_TOKENS,
    LAST_EXAMPLE,
    SEPARATOR,
    AnySite,
    Site,
    Sites,
    joined,
    members,
    plain_sites,
)

GROWING_ROLES = ("x", "y", SEPARATOR)
GROUPS = ("examples", "x", "y", "last example", "no role", "query")

_EMBEDDINGS = ("hook_embed", "blocks.0.hook_resid_pre")
_ROUNDING = 1e-8
_TRIALS, _MOST_PLACES, _DOMINANCE = 16, 4, 3
_ROLES = ("x", "y", SEPARATOR, "query", "readout")
_X, _Y = 0, 1
_GROUP_NAMES = {
    "readout": "readout",
    "query": "query",
    LAST_EXAMPLE: "last example",
    SEPARATOR: "no role",
    "x": "x",
    "y": "y",
}


@dataclass(frozen=True)
class Layer:
    """The tokens of one hook, or a site that the user chose.

    Attributes:
        groups: The sites of a map's row, by their names.
        usual: The site that a probe or DAS takes by default.
        asking: The readout and the query, a site for each token.
        apart: The other tokens whose number does not grow with the context, likewise.
        growing: The groups whose number of tokens does.
        pieces: Single tokens of those, as far as sites can name them.
        owners: The example or query that each token index belongs to, where that is known.
        misses_tokens: Whether tokens without a role could not be swept.
    """

    groups: Mapping[str, AnySite]
    usual: AnySite
    asking: Sequence[Site] = ()
    apart: Sequence[Site] = ()
    growing: Sequence[AnySite] = ()
    pieces: Sequence[Site] = ()
    owners: Mapping[int, int] = field(default_factory=dict)
    is_bottleneck: bool = False
    misses_tokens: bool = False

    @property
    def fixed(self) -> list[Site]:
        return [*self.asking, *self.apart]

    @property
    def sites(self) -> list[AnySite]:
        return [*self.groups.values(), *self.fixed]

    def grows(self, site: AnySite) -> bool:
        """Whether the site has more tokens in a longer context."""
        return not set(plain_sites(self.growing)).isdisjoint(members(site))

    def unions(self) -> dict[str, AnySite]:
        """From small to large. Those that are one group anyway are left out."""
        growing = [each for group in self.growing for each in members(group)]
        found = {"all but the examples": self.fixed, "all examples": growing}
        found["all tokens"] = [*self.fixed, *growing] if self.fixed and growing else []
        unions = {name: joined(sites) for name, sites in found.items() if len(sites) > 1}
        return {name: site for name, site in unions.items() if site not in self.groups.values()}


class TokenGroups:
    """What `trace`, `write` and the audit sweep. A site with no position stands for every group.

    Attributes:
        layers: Those that were asked for, in the order in which they run.
        is_default: Whether the user chose no sites.
        embedding: The tokens before any block, if the model has a hook there.
    """

    def __init__(self, model: Model, plan: Plan, sites: Sites) -> None:
        self._model, self.n_context = model, plan.n_context
        self._trial, self._other = (
            replace(plan, split="validation", n_episodes=_TRIALS).apart("tokens", side).sample()
            for side in range(2)
        )
        self._batch, self._found_owners = model.prepare(self._trial), dict[int, dict[int, int]]()
        self._layers: dict[str, Layer] = {}
        listed = list(dict.fromkeys(checked_sites(model, sites)))
        hooks = [each.hook for site in listed for each in members(site)]
        # Reading the first token raises the usual errors about a hook that is idle or misshapen.
        firsts = [replace(each, position=0) for site in listed for each in members(site)]
        collect(model, self._trial, firsts)
        name = next((each for each in _EMBEDDINGS if self._runs_once(each)), None)
        self._last = hooks[-1]
        with suppress(ValueError):  # a wrapped model need have no default sites
            self._last = model.default_sites()[-1].hook
        hooks += [self._last, name or self._last]
        self._shapes = shapes_at(model, self._trial, dict.fromkeys(hooks), _TRIALS)
        self._order = order = list(self._shapes)
        listed.sort(key=lambda site: max(order.index(each.hook) for each in members(site)))
        self.embedding = None if name is None else self._whole(Site(name))
        self.layers = list(map(self._layer_of, listed))
        self.is_default = sites is None

    def mapped(self) -> list[Layer]:
        """A map's rows. By default it starts at the embedding, for comparison."""
        is_shown = self.is_default and not self.is_embedding(self.layers[0].usual)
        return [self.embedding, *self.layers] if self.embedding and is_shown else self.layers

    @property
    def embedded_examples(self) -> AnySite | None:
        growing = self.embedding.growing if self.embedding else ()
        return joined(plain_sites(growing)) if growing else None

    def is_embedding(self, site: AnySite) -> bool:
        return all(each.hook in _EMBEDDINGS for each in members(site))

    def is_last(self, site: AnySite) -> bool:
        """Whether no layer comes after it."""
        order = self._order
        return any(order.index(each.hook) >= order.index(self._last) for each in members(site))

    def examples_at(self, site: Site) -> list[int]:
        """For each of the site's tokens, the example that it belongs to, or `NO_ITEM`."""
        if isinstance(site, MovingSite):  # one token, which no one example would stand for
            return [NO_ITEM]
        found, n_tokens = self._batch.locate(site), self._shapes[site.hook][1]
        items = found.items.tolist()
        if not isinstance(found.site.position, str):
            owners = self.layer_at(site.hook).owners
            items = [owners.get(each % n_tokens, NO_ITEM) for each in found.positions[0].tolist()]
        return [item if item < self.n_context else NO_ITEM for item in items]

    def items_by_token(self, hook: str) -> list[int]:
        """In a fixed layout. A token that follows each example, such as a separator, is its own."""
        layer, items = self.layer_at(hook), list[int]()
        n_tokens = self._shapes[hook][1]
        with_examples = {cast(int, each.position) % n_tokens for each in layer.pieces}
        for index in range(n_tokens):
            follows = index in with_examples and index > 0
            items.append(layer.owners.get(index, items[-1] if follows else NO_ITEM))
        return items

    def layer_at(self, hook: str) -> Layer:
        """Also for a hook that is not swept."""
        if hook not in self._shapes:
            self._shapes |= shapes_at(self._model, self._trial, [hook], _TRIALS)
        if hook not in self._layers:
            self._layers[hook] = self._whole(Site(hook))
        return self._layers[hook]

    def context_tokens(self) -> dict[Site, Layer]:
        """At each layer but the last, all the tokens before the query, if indices can name them."""
        found = {}
        for layer in self.layers:
            hook = layer.usual.hook
            is_indexed = layer.misses_tokens or (layer.pieces and self._batch.has_fixed_layout)
            if is_indexed and not self.is_last(layer.usual) and not self.is_embedding(layer.usual):
                n_tokens = self._shapes[hook][1]
                asking = (self._batch.locate(each).positions % n_tokens for each in layer.asking)
                taken = {index for each in asking for index in each.flatten().tolist()}
                found[Site(hook, tuple(i for i in range(n_tokens) if i not in taken))] = layer
        first = next((site.position for site in found), None)
        return {site: layer for site, layer in found.items() if site.position == first}

    def _runs_once(self, hook: str) -> bool:
        seen: list[object] = []
        if hook in self._model.hook_dict:
            with hooked(self._model, [(hook, lambda value, hook: seen.append(value))]):
                self._model.predict(self._trial)
        value = seen[0] if len(seen) == 1 else None
        return isinstance(value, Tensor) and value.ndim == 3 and len(value) == _TRIALS

    def _layer_of(self, site: AnySite) -> Layer:
        if isinstance(site, Site) and site.position is None:
            return self._whole(site)
        (site,) = placed(self._model, [site], self._trial)
        name = token_name(site)
        if any(map(self._grows, members(site))):
            return Layer({name: site}, site, growing=[site])
        return Layer({name: site}, site, asking=members(site))

    def _grows(self, site: Site) -> bool:
        """Whether so many of its tokens may be examples' that they have to count as all of them."""
        if isinstance(site, MovingSite):
            return False
        if isinstance(site.position, str):
            return site.position in (*GROWING_ROLES, ALL_TOKENS)
        n_tokens, layer = self._shapes[site.hook][1], self.layer_at(site.hook)

        def tokens(each: Site) -> set[int]:
            return set((self._batch.locate(each).positions[0] % n_tokens).tolist())

        count = len(tokens(site).difference(*map(tokens, layer.fixed)))
        return count > most_few(self.n_context)

    def _whole(self, site: Site) -> Layer:
        n_tokens, roles = self._shapes[site.hook][1], self._roles(site)
        groups: dict[str, AnySite] = {_GROUP_NAMES[role]: at.site for role, at in roles.items()}
        if "x" in roles and "y" in roles and torch.equal(*(roles[r].positions for r in "xy")):
            groups["examples"] = groups.pop("y")
            del groups["x"], roles["x"]
        asking = [roles[role].site for role in ("readout", "query") if role in roles]
        growing = [roles[role].site for role in GROWING_ROLES if role in roles]
        if not self._batch.has_fixed_layout and roles and self._is_main(site.hook):
            # An index means another token in each episode, so only roles can name tokens.
            pieces = [roles[LAST_EXAMPLE].site] if LAST_EXAMPLE in roles else []
            layer = Layer(groups, (asking or growing)[0], asking, growing=growing, pieces=pieces)
            return replace(layer, misses_tokens=SEPARATOR not in roles)

        def at(indices: Sequence[int]) -> Site:
            # From the nearer end, which is the one that holds at other context lengths.
            spelt = [i - n_tokens if 2 * i >= n_tokens > 1 else i for i in indices]
            return replace(site, position=spelt[0] if len(spelt) == 1 else tuple(spelt))

        named = {
            position % n_tokens: item
            for each in roles.values()
            for position, item in zip(each.positions[0].tolist(), each.items.tolist(), strict=True)
        }
        free = [index for index in range(n_tokens) if index not in named]
        owners = (self._owners(site.hook) if free and n_tokens > 1 else {}) | named
        of_examples = [i for i in range(n_tokens) if 0 <= owners.get(i, NO_ITEM) < self.n_context]
        of_query = [index for index in free if owners.get(index) == self.n_context]
        unowned = [index for index in free if index not in owners]
        # Tokens between the examples come with the examples, if there is one for each.
        between = [i for i in unowned if not of_examples or of_examples[0] < i < of_examples[-1]]
        are_slots = not of_examples and not self._is_main(site.hook)
        between = [] if are_slots or len(between) < max(2, self.n_context - 1) else between
        apart = [index for index in unowned if index not in between]
        unnamed = sorted({*of_examples, *between} - set(named))
        last = [index for index in of_examples if owners[index] == self.n_context - 1]
        more = {"query": of_query, "last example": last, "no role": apart}
        for name, indices in more.items():
            if indices:
                groups.setdefault(name, at(indices))
        slots = _by_place_in_example(unnamed, of_examples, owners)
        for place, indices in slots.items():
            name = f"token {place + 1} of each" if growing or len(slots) > 1 else "examples"
            # Counted from the start, so that they fit no shorter context by accident.
            growing.append(replace(site, position=tuple(indices)))
            groups[name] = growing[-1]
        asking += [at([index]) for index in reversed(of_query)]
        return Layer(
            groups,
            asking[0] if asking else at([n_tokens - 1]),
            asking,
            [at([index]) for index in apart],
            growing,
            [at([index]) for index in sorted({*of_examples, *between})],
            owners,
            is_bottleneck=n_tokens == 1,
        )

    def _is_main(self, hook: str) -> bool:
        """Whether it has as many tokens as the first hook, unlike a bottleneck."""
        return self._shapes[hook][1] == next(iter(self._shapes.values()))[1]

    def _roles(self, site: Site) -> dict[str, Location]:
        """Those that the hook has. The query is left out where it is the readout too."""
        found, n_tokens = {}, self._shapes[site.hook][1]

        def fits(at: Location) -> bool:
            return bool(-n_tokens <= at.positions.min() and at.positions.max() < n_tokens)

        for role in _GROUP_NAMES:
            with suppress(NoSuchRoleError):
                found[role] = self._batch.locate(replace(site, position=role))
        # A wrapped model's roles are those of its main stream, and need not fit another hook.
        if not self._is_main(site.hook) or not all(map(fits, found.values())):
            asking = {r: found[r] for r in ("readout", "query") if r in found and fits(found[r])}
            found = {r: at for r, at in asking.items() if at.positions.eq(at.positions[0]).all()}
        if {"query", "readout"} <= set(found):
            query, readout = (found[role].positions % n_tokens for role in ("query", "readout"))
            if query.shape == readout.shape and torch.equal(query, readout):
                natural = self._batch.locate(site).site.position
                del found["readout" if natural == "query" else "query"]
        return found

    def _owners(self, hook: str) -> dict[int, int]:
        """Found by changing each example and the query in turn."""
        n_tokens = self._shapes[hook][1]
        if n_tokens not in self._found_owners:
            first = next(name for name, shape in self._shapes.items() if shape[1] == n_tokens)
            whole = Site(first, tuple(range(n_tokens)))
            before = collect(self._model, self._trial, [whole])[whole]
            changed = (spliced(self._trial, self._other, [i]) for i in range(self.n_context + 1))
            changes = torch.stack([collect(self._model, e, [whole])[whole] for e in changed])
            # Whitened, so that loud features which mix the examples do not drown the others.
            moved = changes.ne(before).any(-1)
            to_white = Frame.between(before.expand_as(changes)[moved], changes[moved]).to_white
            sizes = [((each - before).double() @ to_white).square().sum((0, 2)) for each in changes]
            self._found_owners[n_tokens] = _owners_by(torch.stack(sizes))
        return self._found_owners[n_tokens]


def most_few(n_context: int) -> int:
    """How many of the examples' tokens may still be a summary."""
    return min(max(2, n_context // 3), max(1, n_context - 1))


def _owners_by(sizes: Float[Tensor, "item pos"]) -> dict[int, int]:
    """A token belongs to the item that moves it far more than any other, or to the last that does.

    A rule counts only if it gives each example a token, since a few would pass for all.
    """
    query, (largest, items) = len(sizes) - 1, sizes.topk(2, dim=0)
    owned = (largest[0] > _DOMINANCE * largest[1]).nonzero()[:, 0]
    dominant = dict(zip(owned.tolist(), items[0, owned].tolist(), strict=True))
    moved = sizes > _ROUNDING * largest[0]
    causal = {token: int(each.nonzero().max()) for token, each in enumerate(moved.T) if each.any()}
    # What follows the last example is no part of it, if the first example is shorter.
    of_last = [token for token, item in causal.items() if item == query - 1]
    for token in of_last[sum(item == 0 for item in causal.values()) :]:
        del causal[token]
    for owners in (dominant, causal):
        if set(range(query)) <= set(owners.values()):
            return owners
    return {token: item for token, item in dominant.items() if item == query}


def _by_place_in_example(
    tokens: Sequence[int], of_examples: Sequence[int], owners: Mapping[int, int]
) -> dict[int, list[int]]:
    """Such as each example's first token and each one's second, if examples are that short."""
    starts = sorted({owners[index]: index for index in reversed(of_examples)}.values())
    places: dict[int, list[int]] = {}
    for index in tokens:
        start = max((each for each in starts if each <= index), default=0)
        places.setdefault(index - start, []).append(index)
    return places if len(places) <= _MOST_PLACES else {0: list(tokens)}


def token_name(site: AnySite) -> str:
    def name(each: Site) -> str:
        position = str(each).partition(" @ ")[2]
        if isinstance(each.position, str):
            return position.replace("_", " ")
        return f"token{'s' * isinstance(each.position, tuple)} {position}"

    return " + ".join(dict.fromkeys(map(name, members(site))))


def spliced(episodes: Episodes, other: Episodes, items: Sequence[int]) -> Episodes:
    """The episodes with these examples or queries, counted in that order, from the other ones."""

    def mixed(ours: Tensor, theirs: Tensor) -> Tensor:
        result = ours.clone()
        result[:, list(items)] = theirs[:, list(items)]
        return result

    factors = {name: mixed(each, other.factors[name]) for name, each in episodes.factors.items()}
    return _with_items(episodes, mixed(episodes.x, other.x), mixed(episodes.y, other.y), factors)


def rearranged(episodes: Episodes, items: Int[Tensor, "batch n_context+1"]) -> Episodes:
    """Each episode with its own examples and query, counted in that order, in these places."""
    rows = torch.arange(len(episodes))[:, None]
    factors = {name: each[rows, items] for name, each in episodes.factors.items()}
    return _with_items(episodes, episodes.x[rows, items], episodes.y[rows, items], factors)


def _with_items(like: Episodes, x: Tensor, y: Tensor, factors: Mapping[str, Tensor]) -> Episodes:
    n = like.n_context
    return Episodes(x[:, :n], y[:, :n], x[:, n:], y[:, n:], like.latents, factors, like.extras)


class TokenTable(NamedTuple):
    """Every token of a pass.

    Attributes:
        items: Its example, `n_context` for the query, or `NO_ITEM`.
        is_x: Whether it is of an example's input. With one token an example, `is_y` holds too.
        counterparts: The position with the same role in the other episode.
    """

    items: Int[Tensor, "#batch pos"]
    is_x: Bool[Tensor, "#batch pos"]
    is_y: Bool[Tensor, "#batch pos"]
    counterparts: Int[Tensor, "#batch pos"]
    n_context: int

    @classmethod
    def of(
        cls, groups: TokenGroups, hook: str, batch: Batch, other: Batch, rows: Rows, width: int
    ) -> Self:
        """For a pass over these rows, in which the hook has so many tokens."""
        n, ours, positions = groups.n_context, _located(batch, hook), torch.arange(width)[None]
        if batch.has_fixed_layout:
            is_x, is_y = (
                torch.isin(positions, ours[r].positions % width if r in ours else positions[:0])
                for r in "xy"
            )
            return cls(torch.tensor([groups.items_by_token(hook)]), is_x, is_y, positions, n)
        # A role names the last token of its part, and parts are aligned from their ends.
        items = torch.cat([each.items for each in ours.values()])
        roles = torch.cat([torch.full_like(e.items, _ROLES.index(r)) for r, e in ours.items()])
        ends, their_ends = (_ends(each, hook, rows, width) for each in (batch, other))
        rising, order = ends.sort(stable=True)
        place = torch.searchsorted(rising, positions.expand(len(rows), -1).contiguous())
        part = order.gather(1, place.clamp(max=len(items) - 1))
        # What follows the last role, such as the answer that is shown, goes with the query.
        part = part.where(place < len(items), len(items) - 1)
        starts = _starts(their_ends).gather(1, part)
        alike = their_ends.gather(1, part) + positions - ends.gather(1, part)
        return cls(items[part], roles[part] == _X, roles[part] == _Y, alike.maximum(starts), n)

    def group(self, name: str) -> Bool[Tensor, "#batch pos"]:
        if name in ("x", "y"):
            return self.is_x if name == "x" else self.is_y
        first, last = {
            "examples": (0, self.n_context - 1),
            "last example": (self.n_context - 1,) * 2,
            "no role": (NO_ITEM,) * 2,
            "query": (self.n_context,) * 2,
        }[name]
        return (first <= self.items) & (self.items <= last)

    def aligned(self, theirs: Activation) -> Activation:
        """The other episode's activation, token by token beside this one's."""
        positions = self.counterparts.clamp(max=theirs.shape[1] - 1).to(theirs.device)
        return theirs[torch.arange(len(theirs), device=theirs.device)[:, None], positions]


def _located(batch: Batch, hook: str) -> dict[str, Location]:
    found = {}
    for role in _ROLES:
        with suppress(NoSuchRoleError):
            found[role] = batch.locate(Site(hook, role))
    return found


def _ends(batch: Batch, hook: str, rows: Rows, width: int) -> Int[Tensor, "row part"]:
    located = (e.positions.expand(len(batch.episodes), -1) for e in _located(batch, hook).values())
    ends = torch.cat(list(located), dim=1)[rows]
    return ends.where(ends >= 0, ends + width)


def _starts(ends: Int[Tensor, "row part"]) -> Int[Tensor, "row part"]:
    return ends[:, None].where(ends[:, None] < ends[..., None], -1).amax(-1) + 1
