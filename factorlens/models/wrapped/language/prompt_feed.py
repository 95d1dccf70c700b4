"""Running a causal language model on a text task's episodes.

Prompts are padded on the right. A causal model then needs no mask and no position ids, so a
prompt's activations cannot depend on the rest of its batch, whatever the architecture.
"""

import copy
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import NO_ITEM, Found, Location, NoSuchPositionError
from factorlens.core.site import SEPARATOR, Site
from factorlens.models.nn.observers import is_observed
from factorlens.models.pass_sizes import TOKENS_ON_A_GPU, tokens_that_fit
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.foreign import all_modules, has_token_axis, hook_points, is_bridge
from factorlens.models.wrapped.language.grading import Drafts
from factorlens.models.wrapped.language.kernels import faster_kernels
from factorlens.models.wrapped.language.prompts import Prompt, Prompter
from factorlens.models.wrapped.language.spelling import Spelling

_TOKENS_PER_PASS = 2048  # on a CPU
_NUDGE = 1e-4  # far less than half precision can show


class PromptFeed(Feed):
    """The model has a row for each query. Hooks see an episode's rows end to end, as one."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        n_query: int,
        prompter: Prompter,
        padding: int,
        n_ctx: int | None,
        model: nn.Module,
    ) -> None:
        self.prompts, self._prompter, self._padding = prompts, prompter, padding
        self._n_ctx, self._model, self.n_drafted = n_ctx, model, 0
        self.n_query, self._n_context = n_query, len(prompts[0].y_ends)
        self.label_tokens, self.n_episodes = prompter.label_tokens, len(prompts) // n_query
        self.lengths = torch.tensor([len(prompt.tokens) for prompt in prompts])
        self._width = width = int(self.lengths.max())
        self._rows = torch.tensor([p.tokens + [padding] * (width - len(p.tokens)) for p in prompts])
        self._n_left_out = self.draft_lengths = torch.zeros_like(self.lengths)
        self._cache_arguments: dict[str, Any] = {}
        x_ends = torch.tensor([prompt.x_ends for prompt in prompts])
        y_ends = torch.tensor([prompt.y_ends for prompt in prompts], dtype=torch.long)
        examples = torch.arange(self._n_context).repeat(n_query)
        queries = self._n_context + torch.arange(n_query)
        self._roles = {
            "readout": (self._end_to_end(self.lengths[:, None] - 1), queries),
            "query": (self._end_to_end(x_ends[:, -1:]), queries),
            "x": (self._end_to_end(x_ends[:, :-1]), examples),
            "y": (self._end_to_end(y_ends), examples),
        }
        if items := prompter.separator_items(self._n_context):
            separators = self._end_to_end(torch.tensor([prompt.separators for prompt in prompts]))
            self._roles[SEPARATOR] = separators, torch.tensor(items * n_query)

    @property
    def has_fixed_layout(self) -> bool:
        return False

    @property
    def roles(self) -> Mapping[str, Found]:
        return self._roles

    @property
    def spelling(self) -> Spelling | None:
        return self._prompter.spelling

    def select(self, rows: Int[Tensor, " batch"]) -> "PromptFeed":
        n = self.n_query
        prompts = [self.prompts[row * n + query] for row in rows.tolist() for query in range(n)]
        return self.with_prompts(prompts)

    def with_prompts(self, prompts: Sequence[Prompt]) -> "PromptFeed":
        return PromptFeed(
            prompts, self.n_query, self._prompter, self._padding, self._n_ctx, self._model
        )

    def with_drafts(self, drafts: Drafts) -> "PromptFeed":
        """A draft for each prompt. The roles stay with the prompts' own tokens."""
        feed, longest = copy.copy(self), max(map(len, drafts))
        if self._n_ctx is not None and self._width + longest > self._n_ctx:
            raise ValueError(
                f"A prompt and its answer have up to {self._width + longest} tokens, but the model "
                f"takes at most {self._n_ctx}. Lower n_context, or shorten the texts."
            )
        padded = torch.tensor(
            [[*each, *[self._padding] * (longest - len(each))] for each in drafts], dtype=torch.long
        )
        rows = F.pad(self._rows, (0, longest), value=self._padding)
        feed._rows = rows.scatter(1, self.lengths[:, None] + torch.arange(longest), padded)
        feed._roles = {
            role: (positions + positions // self._width * longest, items)
            for role, (positions, items) in self._roles.items()
        }
        feed.n_drafted, feed.draft_lengths = longest, torch.tensor(list(map(len, drafts)))
        return feed

    def with_cache(self, cache: object, n_last: int | None = None) -> "PromptFeed":
        """For a bridge, and one query an episode.

        With `n_last`, only so many of each prompt's last tokens run. The cache stands for the
        others, padded on the left, which keeps the distances between tokens.
        """
        feed = copy.copy(self)
        feed._cache_arguments = {"past_key_values": cache, "use_cache": True}
        if n_last is not None:
            positions = self.lengths[:, None] + torch.arange(-self._width, self.n_drafted)
            running = positions[:, self._width - n_last :]
            feed._rows = self._rows.gather(1, running)
            feed._n_left_out = self.lengths - n_last
            feed._cache_arguments["position_ids"] = running
            feed._cache_arguments["attention_mask"] = (positions >= 0).long()
        return feed

    def locate(self, site: Site) -> Location:
        found = super().locate(site)
        if not self._n_left_out.any():
            return found
        positions = found.positions - self._n_left_out[:, None]
        if positions.min() < 0:  # it would count from the end
            raise RuntimeError(f"This pass runs only the prompts' last tokens, and not {site}.")
        return found._replace(positions=positions)

    def _at_index(self, hook: str, index: int) -> Found:
        shortest = int(self.lengths.min())
        if not -shortest <= index < shortest:
            raise NoSuchPositionError(
                f"Position {index} is out of range: the shortest prompt here has {shortest} tokens."
            )
        if index == -1:
            return self._roles["readout"]
        # Items differ in length, so any other index may be in another item in the next prompt.
        positions = self._end_to_end(index % self.lengths[:, None])
        return positions, torch.full((self.n_query,), NO_ITEM)

    def tokens(self, device: torch.device) -> Int[Tensor, "batch pos"]:
        return self._rows.reshape(self.n_episodes, -1).to(device)

    def texts(self) -> list[str]:
        return [self._prompter.decode(prompt.tokens) for prompt in self.prompts]

    @property
    def is_for_a_gpu(self) -> bool:
        return self._device.type == "cuda"

    @property
    def _device(self) -> torch.device:
        return next(self._model.parameters(), torch.empty(0)).device

    def _tokens_per_pass(self) -> int:
        if not self.is_for_a_gpu:
            return _TOKENS_PER_PASS
        cfg = getattr(self._model, "cfg", None)
        return min(TOKENS_ON_A_GPU, tokens_that_fit(cfg, self._width, self._device))

    def episodes_per_pass(self) -> int:
        return max(1, self._tokens_per_pass() // (self.n_query * self._width))

    def groups(self, most: int, n_passes: int = 1) -> list[Int[Tensor, " batch"]]:
        """Episodes of like length go together, so that few tokens are padding."""
        n_tokens = n_passes * self._tokens_per_pass()
        lengths, order = (
            self.lengths.unflatten(0, (-1, self.n_query)).amax(1).sort(descending=True, stable=True)
        )
        found, start = [], 0
        while start < len(order):
            size = min(max(1, n_tokens // (self.n_query * int(lengths[start]))), most)
            found.append(order[start : start + size])
            start += size
        return found

    def run(self, model: nn.Module, device: torch.device) -> Float[Tensor, "batch n_query labels"]:
        """The log probability of each label's first token. Free answers add the best other's."""
        log_probs, tokens = self.log_probs(model, device), self.label_tokens.to(device)
        chosen = log_probs.index_select(1, tokens)
        if self.spelling:
            other = log_probs.index_fill(1, tokens, torch.finfo(log_probs.dtype).min).amax(1, True)
            chosen = torch.cat([chosen, other], dim=1)
        return chosen.reshape(self.n_episodes, self.n_query, -1)

    @property
    def reads(self) -> Int[Tensor, "row 1+draft"]:
        """Where `log_probs` has each prompt's, and then each drafted token's or else the last's."""
        counts = 1 + self.draft_lengths
        steps = torch.arange(1 + self.n_drafted).minimum(self.draft_lengths[:, None])
        return (counts.cumsum(0) - counts)[:, None] + steps

    def log_probs(self, model: nn.Module, device: torch.device) -> Float[Tensor, "read vocabulary"]:
        """After each prompt and each drafted token. Padding is not unembedded."""
        _check_one_rope(model, int(self.lengths.min()), self._width + self.n_drafted)
        with ExitStack() as stack:
            unembed = getattr(model, "unembed", None)
            if isinstance(unembed, nn.Module) and not is_observed(*unembed.modules()):
                stack.enter_context(self._reading_out_only(unembed))
            for point in hook_points(model) if self.n_query > 1 else ():
                if is_observed(point) and has_token_axis(point):
                    stack.enter_context(self._shown_by_episode(point))
            options: dict[str, Any] = {"use_cache": False} if is_bridge(model) else {}
            for name, value in self._cache_arguments.items():
                options[name] = value.to(device) if isinstance(value, Tensor) else value
            with faster_kernels(all_modules(model) if device.type == "cpu" else ()):
                logits: Tensor = model(self._rows.to(device), **options)
        logits = (self._at_readout(logits) if logits.shape[1] > 1 else logits)[:, 0]
        return (_without_ties(logits) if logits.element_size() < 4 else logits).log_softmax(-1)

    def _at_readout(self, values: Float[Tensor, "row pos d"]) -> Float[Tensor, "read 1 d"]:
        is_read = torch.arange(1 + self.n_drafted) <= self.draft_lengths[:, None]
        rows, steps = is_read.nonzero().T
        positions = (self.lengths - self._n_left_out - 1)[rows] + steps
        return values[rows.to(values.device), positions.to(values.device), None]

    def _reading_out_only(self, unembed: nn.Module) -> AbstractContextManager[Any]:
        """Logits at every position would take more memory than all the rest."""
        calls = itertools.count()

        def select(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            if next(calls):  # the other pass got this one's positions
                raise RuntimeError(
                    "A hook ran the language model during one of its own passes. Compute what "
                    "the hook needs beforehand."
                )
            return self._at_readout(inputs[0]), *inputs[1:]

        handle: AbstractContextManager[Any] = unembed.register_forward_pre_hook(select)
        return handle

    def _end_to_end(self, positions: Int[Tensor, "row k"]) -> Int[Tensor, "batch n_query*k"]:
        by_query: Tensor = positions.unflatten(0, (-1, self.n_query))
        starts = (self._width + self.n_drafted) * torch.arange(self.n_query)
        return (by_query + starts[:, None]).flatten(1)

    @contextmanager
    def _shown_by_episode(self, point: nn.Module) -> Iterator[None]:
        """Reshape before the point's first hook, and back after its last."""
        pending: list[tuple[Any, Tensor | None]] = []

        def join(module: nn.Module, inputs: Any, value: Any) -> Tensor | None:
            joined = None
            if isinstance(value, Tensor) and value.shape[:2] == self._rows.shape:
                joined = value.unflatten(0, (-1, self.n_query)).flatten(1, 2)
            pending.append((value, joined))
            return joined

        def part(module: nn.Module, inputs: Any, value: Any) -> Any:
            original, joined = pending.pop()
            if joined is None:
                return None
            if value is joined and joined.data_ptr() == original.data_ptr():
                return original  # a bridge takes any other object for an edit
            return value.unflatten(1, (self.n_query, -1)).flatten(0, 1)

        with point.register_forward_hook(join, prepend=True), point.register_forward_hook(part):
            yield


def _check_one_rope(model: nn.Module, shortest: int, longest: int) -> None:
    """LongRoPE takes other frequencies for a whole pass once any of its rows is long."""
    config = getattr(getattr(model, "original_model", None), "config", None)
    rope = getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return
    name = "original_max_position_embeddings"
    if shortest <= (switch := rope.get(name) or getattr(config, name, longest)) < longest:
        raise ValueError(
            f"This model changes its rotary frequencies (rope) above {switch} tokens, and these "
            f"prompts and answers have {shortest} to {longest}, so the longer would change the "
            "shorter ones' results. Choose an n_context that keeps them all on one side."
        )


def _without_ties(logits: Float[Tensor, "*lead vocabulary"]) -> Float[Tensor, "*lead vocabulary"]:
    """In float32, and with the token that greedy generation would take ahead of its equals."""
    precise = logits.float()
    best, first = precise.max(-1, keepdim=True)
    if ((precise == best).sum(-1) > 1).any():
        warnings.warn(
            f"In {logits.dtype}, the model's best two tokens sometimes round to one logit, so "
            "rounding decides some answers. For figures to publish, load it in float32.",
            stacklevel=1,
        )
    return precise.scatter_add(-1, first, torch.full_like(best, _NUDGE))
