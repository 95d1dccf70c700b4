"""Episodes as one float tensor.

Tokens are `[batch, feature, pos]`, because TransformerLens's patching helpers take the last axis
for the positions. The features are two role flags (has a label, has none), then x and y as their
variables encode them, with zeros for whatever a token does not carry. A causal model's query looks
like any other x token, so that what it learns at each position holds for a query there. Only
for a model that is told the latents, every token ends with them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Generator, Tensor

from factorlens.core.checks import check_finite
from factorlens.core.episodes import Episodes
from factorlens.core.variables import Variable
from factorlens.models.nn.blocks import Embed, SymbolEmbed

Tokens = Float[Tensor, "batch feature pos"]
Symbols = Int[Tensor, "batch pos"]

N_FLAGS = 2
LABELLED_FLAG, UNLABELLED_FLAG = 0, 1


@dataclass(frozen=True)
class Layout:
    """Which token is where. Queries come last."""

    n_context: int
    n_query: int
    interleaved: bool

    @property
    def first_query(self) -> int:
        return self.n_context * (2 if self.interleaved else 1)

    @property
    def n_tokens(self) -> int:
        return self.first_query + self.n_query

    @property
    def roles(self) -> dict[str, range]:
        stride = 2 if self.interleaved else 1
        return {
            "query": range(self.first_query, self.n_tokens),
            "x": range(0, self.first_query, stride),
            "y": range(stride - 1, self.first_query, stride),
        }

    @property
    def items(self) -> list[int]:
        """The example that each token belongs to."""
        context = sorted([*range(self.n_context)] * (2 if self.interleaved else 1))
        return [*context, *range(self.n_context, self.n_context + self.n_query)]

    def positions(self, device: torch.device) -> Int[Tensor, " pos"]:
        return torch.arange(self.n_tokens, device=device)

    def flags(self, device: torch.device) -> Float[Tensor, "2 pos"]:
        position = self.positions(device)
        labelled = position < self.first_query
        if self.interleaved:
            labelled = labelled & (position % 2 == 1)
        return torch.stack([labelled, ~labelled]).float()


@dataclass(frozen=True)
class Tokenizer:
    """With `interleaved`, x and y have a token each; otherwise they share one."""

    x: Variable
    y: Variable
    interleaved: bool
    latents: Mapping[str, Variable]

    @property
    def variables(self) -> list[Variable]:
        return [self.x, self.y, *self.latents.values()]

    def make_embed(self, d_model: int, generator: Generator) -> Embed:
        return Embed(N_FLAGS, self.variables, d_model, generator)

    def layout(self, episodes: Episodes) -> Layout:
        return Layout(episodes.n_context, episodes.n_query, self.interleaved)

    def encode(self, episodes: Episodes, *, check_values: bool) -> Tokens:
        for name, variable in (("x_context", self.x), ("y_context", self.y), ("x_query", self.x)):
            values = getattr(episodes, name)
            variable.check_shape(f"episodes.{name}", values, values.shape[:2])
            if check_values:
                variable.check_values(f"episodes.{name}", values)
        x = F.pad(_features(self.x, episodes.x_context), (0, self.y.width))
        y = F.pad(_features(self.y, episodes.y_context), (self.x.width, 0))
        context = torch.stack([x, y], dim=2).flatten(1, 2) if self.interleaved else x + y
        queries = F.pad(_features(self.x, episodes.x_query), (0, self.y.width))
        flags = self.layout(episodes).flags(episodes.device).expand(len(episodes), -1, -1)
        parts = [flags, torch.cat([context, queries], dim=1).mT]
        for name, variable in self.latents.items():
            if (told := episodes.latents.get(name)) is None:
                raise ValueError(f"This model is told the latents, but the episodes lack {name!r}.")
            variable.check_shape(f"episodes.latents[{name!r}]", told, (len(episodes),))
            if check_values:
                variable.check_values(f"episodes.latents[{name!r}]", told)
            parts.append(_features(variable, told)[:, :, None].expand(-1, -1, flags.shape[-1]))
        return torch.cat(parts, dim=1)

    def read_layout(self, tokens: Tokens) -> Layout:
        """The layout that a tensor's flags spell, after checking the tensor."""
        n_features = N_FLAGS + sum(variable.width for variable in self.variables)
        if tokens.ndim != 3 or tokens.shape[1] != n_features or not tokens.numel():
            raise ValueError(
                f"Tokens must have shape [batch, {n_features}, pos], with the positions "
                f"last, but got {list(tokens.shape)}. Make them with model.to_tokens(episodes)."
            )
        check_finite("The token tensor", tokens)
        # Flags are rounded, so that tokens may be perturbed or scaled a little for attribution.
        flags = (tokens[:, :N_FLAGS] > 0.5).float()
        n_context = int(flags[0, LABELLED_FLAG].sum())
        n_query = tokens.shape[2] - n_context * (2 if self.interleaved else 1)
        layout = Layout(n_context, n_query, self.interleaved)
        if n_query < 0 or (flags != layout.flags(tokens.device)).any():
            raise ValueError(
                f"The first {N_FLAGS} features of these tokens are not this model's role flags. "
                "Make tokens with model.to_tokens(episodes), and leave the flags as they are."
            )
        return layout


class SymbolTokenizer(Tokenizer):
    """The tokens are `episodes.x`, as integers."""

    def make_embed(self, d_model: int, generator: Generator) -> Embed:
        return SymbolEmbed(0, [self.x], d_model, generator)

    def encode(self, episodes: Episodes, *, check_values: bool) -> Symbols:
        tokens = episodes.x
        self.x.check_shape("episodes.x", tokens, tokens.shape[:2])
        if check_values:
            self.x.check_values("episodes.x", tokens)
        return tokens

    def read_layout(self, tokens: Symbols) -> Layout:
        """The last token is the query."""
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"Tokens must have shape [batch, pos], but got {list(tokens.shape)}.")
        self.x.check_values("The token tensor", tokens)
        return Layout(tokens.shape[1] - 1, 1, interleaved=False)


def _features(variable: Variable, values: Shaped[Tensor, "..."]) -> Float[Tensor, "*lead width"]:
    return variable.to_standard(variable.encode(values))
