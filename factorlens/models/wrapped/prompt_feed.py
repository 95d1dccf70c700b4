"""Running a causal language model on a text task's episodes.

Prompts are padded on the right. A causal model then needs no mask and no position ids, so a
prompt's activations cannot depend on the rest of its batch, whatever the architecture.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import NO_ITEM, Found, Location, NoSuchPositionError
from factorlens.core.episodes import Episodes
from factorlens.core.site import SEPARATOR, Site
from factorlens.core.task import Task
from factorlens.core.variables import Categorical
from factorlens.models.nn.observers import is_observed
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.foreign import has_token_axis, hook_points, is_bridge
from factorlens.models.wrapped.prompts import Prompt, Prompter, Question

_TOKENS_PER_PASS = 2048


class Prompting:
    """A template, checked against a task and a model."""

    def __init__(
        self, model: nn.Module, task: Task, template: str, labels: Sequence[str] | None
    ) -> None:
        tokenizer, cfg = _tokenizer_of(model), getattr(model, "cfg", None)
        texts = getattr(task, "texts", None)
        if not callable(texts):
            raise TypeError(
                f"{type(task).__name__} is not a text task. Give it a method texts(episodes) that "
                "returns each episode's inputs as strings, the context's and then the queries'."
            )
        self._task, self._texts_of = task, texts
        self._n_ctx: int | None = getattr(cfg, "n_ctx", None)
        has_bos = getattr(cfg, "default_prepend_bos", True) and tokenizer.bos_token_id is not None
        words = _checked_labels(task, labels)
        sample = self._texts(task.sample(1, split="validation", seed=0))[0][-1]
        start = [tokenizer.bos_token_id] if has_bos else []
        self._prompter = Prompter(template, words, tokenizer, start, sample)
        self._padding = tokenizer.pad_token_id or 0

    def __call__(self, episodes: Episodes) -> Feed:
        n = episodes.n_context
        self._task.y.check_values("y_context", episodes.y_context)
        # Each query has a prompt of its own, so that it sees neither other queries nor answers.
        questions = [
            Question([*texts[:n], query], labels)
            for texts, labels in zip(
                self._texts(episodes), episodes.y_context.tolist(), strict=True
            )
            for query in texts[n:]
        ]
        prompts = self._prompter(questions)
        longest = max(len(prompt.tokens) for prompt in prompts)
        if self._n_ctx is not None and longest > self._n_ctx:
            raise ValueError(
                f"A prompt with {n} examples has {longest} tokens, but the model takes at most "
                f"{self._n_ctx}. Lower n_context, or shorten the texts or the template."
            )
        return PromptFeed(prompts, episodes.n_query, self._prompter, self._padding)

    def _texts(self, episodes: Episodes) -> Sequence[Sequence[str]]:
        texts: Sequence[Sequence[str]] = self._texts_of(episodes)
        n = episodes.n_context + episodes.n_query
        if len(texts) != len(episodes) or any(isinstance(r, str) or len(r) != n for r in texts):
            raise ValueError(
                f"{type(self._task).__name__}.texts must return {len(episodes)} lists of {n} "
                "strings here: for each episode, the context's inputs and then the queries'."
            )
        return texts


class PromptFeed(Feed):
    """The model has a row for each query. Hooks see an episode's rows end to end, as one."""

    def __init__(
        self, prompts: Sequence[Prompt], n_query: int, prompter: Prompter, padding: int
    ) -> None:
        self._prompts, self._prompter, self._padding = prompts, prompter, padding
        self.n_query, self._n_context = n_query, len(prompts[0].y_ends)
        self._label_tokens, self.n_episodes = prompter.label_tokens, len(prompts) // n_query
        self.lengths = torch.tensor([len(prompt.tokens) for prompt in prompts])
        self._width = width = int(self.lengths.max())
        self._rows = torch.tensor([p.tokens + [padding] * (width - len(p.tokens)) for p in prompts])
        self._n_left_out = torch.zeros_like(self.lengths)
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

    def select(self, rows: Int[Tensor, " batch"]) -> "PromptFeed":
        n = self.n_query
        prompts = [self._prompts[row * n + query] for row in rows.tolist() for query in range(n)]
        return PromptFeed(prompts, n, self._prompter, self._padding)

    def with_cache(self, cache: object, n_last: int | None = None) -> "PromptFeed":
        """For a bridge, and one query an episode.

        With `n_last`, only so many of each prompt's last tokens run. The cache stands for the
        others, padded on the left, which keeps the distances between tokens.
        """
        feed = copy.copy(self)
        feed._cache_arguments = {"past_key_values": cache, "use_cache": True}
        if n_last is not None:
            positions = self.lengths[:, None] + torch.arange(-self._width, 0)
            feed._rows = self._rows.gather(1, positions[:, -n_last:])
            feed._n_left_out = self.lengths - n_last
            feed._cache_arguments["position_ids"] = positions[:, -n_last:]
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
        return self._rows.reshape(-1, self.n_query * self._width).to(device)

    def episodes_per_pass(self) -> int:
        return max(1, _TOKENS_PER_PASS // (self.n_query * self._width))

    def run(self, model: nn.Module, device: torch.device) -> Float[Tensor, "batch n_query labels"]:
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
            logits = model(self._rows.to(device), **options)
        if logits.shape[1] > 1:
            logits = self._at_readout(logits)
        precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
        chosen: Tensor = precise.log_softmax(-1)[..., self._label_tokens]
        return chosen.reshape(-1, self.n_query, len(self._label_tokens))

    def _at_readout(self, values: Float[Tensor, "row pos d"]) -> Float[Tensor, "row 1 d"]:
        last = (self.lengths - self._n_left_out - 1).to(values.device)
        return values[torch.arange(len(values), device=values.device), last][:, None]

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
        return (by_query + self._width * torch.arange(self.n_query)[:, None]).flatten(1)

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


def _tokenizer_of(model: nn.Module) -> Any:
    tokenizer = getattr(model, "tokenizer", None)
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(
            "A template needs model.tokenizer to be a fast Hugging Face tokenizer, which tells "
            "where each token is in the text. Set one, or pass to_tokens= and to_predictions=."
        )
    direction = getattr(getattr(model, "cfg", None), "attention_dir", "causal")
    is_decoder = not is_bridge(model) or (
        getattr(model.adapter, "supports_causal_loss", True)
        and not getattr(getattr(model.original_model, "config", None), "is_encoder_decoder", False)
    )
    if direction != "causal" or not is_decoder:
        raise ValueError(
            "A template needs a causal, decoder-only language model. For any other, pass "
            "to_tokens= and to_predictions= instead."
        )
    return tokenizer


def _checked_labels(task: Task, given: Sequence[str] | None) -> tuple[str, ...]:
    if not isinstance(task.y, Categorical) or task.y.shape:
        raise ValueError(
            f"A template needs a task whose y is one class label, but this one's is {task.y}. "
            "Pass to_tokens= and to_predictions= instead."
        )
    labels = getattr(task, "labels", None) if given is None else given
    if (
        not isinstance(labels, Sequence)
        or isinstance(labels, str)
        or len(labels) != task.y.n_classes
        or not all(isinstance(label, str) and label.strip() for label in labels)
    ):
        raise ValueError(
            f"Pass labels= as a list of {task.y.n_classes} words, one for each class of "
            f"{type(task).__name__}'s y. Got {labels!r}."
        )
    return tuple(labels)
