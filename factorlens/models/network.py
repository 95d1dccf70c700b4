"""The forward pass that all of our architectures share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.randomness import seeded_generator, users_defaults
from factorlens.core.task import Task
from factorlens.core.variables import Variable
from factorlens.models.nn.attention import Mask
from factorlens.models.nn.blocks import PastOf, make_blocks
from factorlens.models.nn.config import ModelConfig
from factorlens.models.nn.hooked import LensModule
from factorlens.models.nn.layers import Embed, Residual, make_norm
from factorlens.models.nn.lens import HookPoint
from factorlens.models.nn.observers import is_observed, is_plain
from factorlens.models.nn.tokens import N_FLAGS, Layout, Tokenizer, Tokens

Predictions = Float[Tensor, "batch prediction d_out"]
RolesAndItems = tuple[Mapping[str, Sequence[int]], Sequence[int]]
"""Along one hook's position axis: each role's tokens, the natural role first, and their items."""


class Tail(NamedTuple):
    """The last tokens of `blocks`, which the answers come from: the queries, or the readout token.

    Attributes:
        first_block: From this block on, a change to them reaches the answers through them alone.
        mask: That of the whole sequence.
    """

    first_block: int
    first_token: int
    mask: Mask


class Network(LensModule):
    """The half of `HookedModel` that an architecture fills in, and that shortcuts run parts of."""

    task: Task
    kind: ClassVar[str]
    causal: ClassVar[bool] = False
    _config_class: ClassVar[type[ModelConfig]] = ModelConfig
    _sizes: ClassVar[Mapping[str, Mapping[str, Any]]]

    def __init__(self, cfg: ModelConfig, task: Task) -> None:
        super().__init__()
        self.cfg, self.task = cfg, task
        self._tokenizer = self._make_tokenizer()
        self._ablation: str | None = None
        self._running_layout: Layout | None = None
        self._skipped_tokens = 0
        generator = seeded_generator(cfg.seed, "weights")
        self.embed = self._make_embed(generator)
        self.hook_embed = HookPoint()
        self.blocks = self._make_blocks(generator)
        self.ln_final = make_norm(cfg)
        self._add_parts(generator)
        self._parts_as_built = tuple(self.modules())[1:]
        self.setup()
        self.eval()

    def _make_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._x_read(), self.task.y, self.causal, self._latents_told())

    def _make_embed(self, generator: torch.Generator) -> Embed:
        return Embed(N_FLAGS, self._tokenizer.variables, self.cfg.d_model, generator)

    def _make_blocks(self, generator: torch.Generator) -> nn.ModuleList:
        return make_blocks(self.cfg.n_layers, self.cfg, generator)

    def _add_parts(self, generator: torch.Generator) -> None:
        """Add the architecture's own modules."""
        raise NotImplementedError

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        raise NotImplementedError

    def _tail(self, layout: Layout) -> Tail | None:
        """What a shortcut needs to know. A model that has a tail also has `_answer`."""
        return None

    def _answer(self, tail: Residual, queries: Tokens) -> Predictions:
        """The queries' outputs, from the tail's final residual stream."""
        raise NotImplementedError

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        return layout.roles, layout.items

    def _x_read(self) -> Variable:
        """What a token holds of its item."""
        return self.task.x

    def _encode(self, episodes: Episodes, *, check_values: bool) -> Tokens:
        return self._tokenizer.encode(episodes, check_values=check_values)

    def _latents_told(self) -> Mapping[str, Variable]:
        """The latents that are part of the model's input."""
        return {}

    def _check_latents(self, task: Task) -> None:
        """Raise if the model is built around latents that this task lacks."""

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Float[Tensor, ""] | float]:
        """The predictions, and whatever the model adds to the task's loss."""
        return self(episodes, check_values=False), 0.0

    def _transform(
        self,
        resid: Residual,
        mask: Mask,
        first: int = 0,
        first_block: int = 0,
        past_of: PastOf | None = None,
    ) -> Residual:
        """The final residual stream at the positions from `first` on."""
        unread = 0
        if (
            first > 0  # as a truth value, torch 2.6 would compile it anew for each length
            and first_block < len(self.blocks)
            and is_plain(self.blocks, *self.blocks[-1].modules(), *self.ln_final.modules())
        ):
            unread = first  # nothing would see the last block's other positions
        normalized: Residual = self.ln_final(self.blocks(resid, mask, unread, first_block, past_of))
        return normalized[:, first - unread :]

    def forward(self, input: Episodes | Tokens, *, check_values: bool = True) -> Predictions:
        """Predictions with the queries last: values, or logits for class labels.

        Args:
            input: Episodes, or the tokens of `to_tokens`.
            check_values: Look for NaN and out-of-range labels in episodes. It makes the host
                wait for the device, so training turns it off.
        """
        if isinstance(input, Episodes):
            tokens = self._encode(input, check_values=check_values)
            layout = self._tokenizer.layout(input)
        elif isinstance(input, Tensor):
            tokens, layout = input, self._tokenizer.read_layout(input)
        else:
            raise TypeError(f"A model takes Episodes or tokens, got {type(input).__name__}.")
        self._check_context(layout.n_context)
        if layout.n_query == 0:
            raise ValueError("The input has no query. Sample with n_query=1 or more.")
        outer = self._running_layout, self._skipped_tokens  # torch 2.6 cannot compile `_running`
        self._running_layout, self._skipped_tokens = layout, 0
        try:
            outputs = self._compute(self.embed.placed(tokens), layout)
        finally:
            self._running_layout, self._skipped_tokens = outer
        return self._tokenizer.y.from_standard(outputs)

    @contextmanager
    def _running(self, layout: Layout, skipped_tokens: int = 0) -> Iterator[None]:
        """Tell `locate` about the pass."""
        outer = self._running_layout, self._skipped_tokens  # a hook may call the model
        self._running_layout, self._skipped_tokens = layout, skipped_tokens
        try:
            yield
        finally:
            self._running_layout, self._skipped_tokens = outer

    def _is_as_built(self) -> bool:
        """Whether it has no hooks, and none of its parts or methods has been replaced."""
        modules = tuple(self.modules())
        return (
            type(self).__module__.startswith("factorlens.")
            and modules[1:] == self._parts_as_built
            and not is_observed(*modules)
            and not any(callable(getattr(type(self), name, None)) for name in vars(self))
        )

    def _check_context(self, n_context: int) -> None:
        """Raise unless the model accepts a context of this length."""
        if n_context == 0 and not self.causal:
            raise ValueError(
                f"The context is empty, and the {self.kind} model needs at least one example. "
                "Use n_context=1 or more, or a causal model such as gpt2."
            )
        if self.cfg.max_context is not None and n_context > self.cfg.max_context:
            raise ValueError(
                f"The context is too long: {n_context} examples, where this model's max_context "
                f"is {self.cfg.max_context}. Shorten it, or pass max_context= to make_model."
            )

    def to_tokens(self, episodes: Episodes) -> Tokens:
        """The model's input as one tensor, with the positions last. It holds no query label."""
        return self.embed.placed(self._encode(episodes, check_values=True))

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The predictions for the queries alone."""
        with users_defaults():  # for their hooks
            predictions: Predictions = self(episodes)
        return predictions[:, -episodes.n_query :]
