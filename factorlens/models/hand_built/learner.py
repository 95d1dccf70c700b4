"""What every design shares: a row of tokens, a stream of named slots, and blocks that edit it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.task import Task
from factorlens.models.nn.lens import HookedRootModule, HookPoint

Vectors = Float[Tensor, "batch pos d"]

_LEAST_WIDTH = 16
_MOST_STRETCH = 5.0


class Stream:
    """The stream in its plain basis. `stream["query", "x"]` is the slot x of the query tokens."""

    def __init__(
        self, values: Vectors, tokens: Mapping[str, slice], slots: Mapping[str, slice]
    ) -> None:
        self.values, self._tokens, self._slots = values, tokens, slots

    def __getitem__(self, key: tuple[str, str]) -> Vectors:
        return self.values[:, self._tokens[key[0]], self._slots[key[1]]]

    def __setitem__(self, key: tuple[str, str], value: Vectors) -> None:
        self.values = self.values.clone()  # gradients need what was read to stay as it was
        self.values[:, self._tokens[key[0]], self._slots[key[1]]] = value

    def examples(self) -> tuple[Vectors, Vectors]:
        """The inputs and the outputs, as the examples' y tokens hold them."""
        return self["y", "x"], self["y", "y"]


@dataclass(frozen=True)
class Design:
    """A learner. Its tokens are a start token if any, the examples, the separators, the queries.

    Attributes:
        blocks: Each edits the stream. One of them fills the queries' slot `"answer"`.
        slots: The widths of the slots besides `"x"`, `"y"`, `"is_query"` and `"answer"`.
        held: The accepted sites, each as a block's number and the name of some tokens.
        interleaved: Whether an example is two tokens, its x and then its y.
        skewed: Whether the basis stretches the stream as well as rotating it.
    """

    task: Task
    latent: str
    blocks: Sequence[Callable[[Stream], None]]
    slots: Mapping[str, int] = field(default_factory=dict)
    held: Sequence[tuple[int, str]] = ()
    _: KW_ONLY
    start: bool = False
    separators: int = 0
    interleaved: bool = False
    skewed: bool = False
    hook_embed: bool = True

    def layout(self, n_context: int, n_query: int) -> dict[str, slice]:
        first, step = int(self.start), 1 + self.interleaved
        end = first + step * n_context
        return {
            "start": slice(0, first),
            "x": slice(first, end, step),
            "y": slice(first + step - 1, end, step),
            "last_example": slice(max(first, end - step), end),
            "separator": slice(end, end + self.separators),
            "query": slice(end + self.separators, end + self.separators + n_query),
        }

    def indices(self, n_context: int, n_query: int) -> dict[str, range]:
        layout = self.layout(n_context, n_query)
        return {name: range(layout["query"].stop)[tokens] for name, tokens in layout.items()}

    def positions(self, episodes: Episodes) -> dict[str, range]:
        indices = self.indices(episodes.n_context, episodes.n_query)
        return {role: indices[role] for role in ("x", "y", "query")}

    def to_tokens(self, episodes: Episodes) -> Vectors:
        """Each token is an x, a y and a flag for queries, with zeros for what it lacks."""
        layout, task = self.layout(episodes.n_context, episodes.n_query), self.task
        queries, d_x = task.x.encode(episodes.x_query), task.x.width
        tokens = queries.new_zeros(len(episodes), layout["query"].stop, d_x + task.y.width + 1)
        tokens[:, layout["x"], :d_x] = task.x.encode(episodes.x_context)
        tokens[:, layout["y"], d_x:-1] = task.y.encode(episodes.y_context)
        tokens[:, layout["query"], :d_x] = queries
        tokens[:, layout["query"], -1] = 1
        return tokens


class Learner(HookedRootModule):
    """Runs a design. Hooks see its stream in a random basis, around a random origin."""

    def __init__(self, design: Design, generator: torch.Generator) -> None:
        super().__init__()
        self._design, x, y = design, design.task.x.width, design.task.y.width
        self._slots, used = {}, 0
        for name, size in {"x": x, "y": y, "is_query": 1, "answer": y, **design.slots}.items():
            self._slots[name], used = slice(used, used + size), used + size

        width = max(used, _LEAST_WIDTH)
        first, second = torch.linalg.qr(torch.randn(2, width, width, generator=generator)).Q
        stretch = _MOST_STRETCH ** torch.linspace(-1, 1, width) if design.skewed else 1.0
        basis = (first * stretch) @ second
        self.basis = nn.Parameter(basis, requires_grad=False)
        self.inverse = nn.Parameter(basis.double().inverse().to(basis), requires_grad=False)
        self.origin = nn.Parameter(torch.randn(width, generator=generator), requires_grad=False)

        self.hook_embed = HookPoint() if design.hook_embed else nn.Identity()
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"hook_resid_post": HookPoint()}) for _ in design.blocks
        )
        self.setup()  # type: ignore[no-untyped-call]

    def forward(self, tokens: Vectors) -> Float[Tensor, "batch n_query d_out"]:
        design, n_query = self._design, int(tokens[0, :, -1].sum())
        n_example_tokens = tokens.shape[1] - design.start - design.separators - n_query
        layout = design.layout(n_example_tokens // (1 + design.interleaved), n_query)

        def opened(resid: Vectors) -> Stream:
            return Stream((resid - self.origin) @ self.inverse, layout, self._slots)

        plain = F.pad(tokens, (0, len(self.basis) - tokens.shape[-1]))
        resid = self.hook_embed(plain @ self.basis + self.origin)
        for edit, block in zip(design.blocks, self.blocks, strict=True):
            edit(stream := opened(resid))
            resid = block.get_submodule("hook_resid_post")(stream.values @ self.basis + self.origin)
        return opened(resid)["query", "answer"]
