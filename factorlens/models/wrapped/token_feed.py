"""A sequence task's tokens, fed as they are to a model that returns logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import Found, NoSuchPositionError
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import users_defaults
from factorlens.core.sequences import SequenceTask, Symbols
from factorlens.core.site import ALL_TOKENS
from factorlens.models.wrapped.feeds import Feed


@dataclass(frozen=True)
class TokenFeeding:
    """It refuses at once a model whose configuration does not fit the task."""

    model: nn.Module
    task: SequenceTask

    def __post_init__(self) -> None:
        cfg = getattr(self.model, "cfg", None)
        _check_vocabulary(getattr(cfg, "d_vocab_out", -1), self.task)
        if getattr(cfg, "attention_dir", "causal") != "causal":
            raise ValueError(
                "This model's attention is not causal, so each position would see the token that "
                "it has to predict. Use a causal model."
            )

    def __call__(self, episodes: Episodes) -> Feed:
        tokens, cfg = episodes.x, getattr(self.model, "cfg", None)
        self.task.x.check_shape("episodes.x", tokens, tokens.shape[:2])
        has_table = getattr(cfg, "positional_embedding_type", None) in ("standard", "shortformer")
        if has_table and tokens.shape[1] > (n_ctx := getattr(cfg, "n_ctx", tokens.shape[1])):
            raise ValueError(
                f"These sequences have {tokens.shape[1]} tokens with their queries, and the "
                f"model's n_ctx is {n_ctx}. Use n_context={n_ctx - episodes.n_query} or less."
            )
        return _TokenFeed(self.task, tokens, episodes.n_query)


class _TokenFeed(Feed):
    def __init__(self, task: SequenceTask, tokens: Symbols, n_query: int) -> None:
        self._task, self._tokens = task, tokens
        self.n_episodes, self.n_query = len(tokens), n_query

    def tokens(self, device: torch.device) -> Symbols:
        return self._tokens.to(device)

    def run(self, model: nn.Module, device: torch.device) -> Float[Tensor, "batch pos n_tokens"]:
        with users_defaults():
            output = model(self.tokens(device))
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != self._tokens.shape:
            got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"For tokens {list(self._tokens.shape)} the model returned {got}, and not logits "
                "[batch, pos, vocabulary]. Pass to_tokens= and to_predictions= to wrap."
            )
        _check_vocabulary(logits.shape[-1], self._task)
        return logits

    def select(self, rows: Int[Tensor, " batch"]) -> Feed:
        return _TokenFeed(self._task, self._tokens[rows], self.n_query)

    @cached_property
    def roles(self) -> Mapping[str, Found]:
        places = torch.arange(self._tokens.shape[1])
        context, query = places.tensor_split([len(places) - self.n_query])
        found = {"query": query, "readout": query, "x": context, "y": context, ALL_TOKENS: places}
        return {role: (each[None], each) for role, each in found.items()}

    def _natural(self, hook: str) -> str:
        return "query"

    def _at_index(self, hook: str, index: int) -> Found:
        if not -(length := self._tokens.shape[1]) <= index < length:
            raise NoSuchPositionError(f"Position {index} is out of range: there are {length} here.")
        return torch.tensor([[index % length]]), torch.tensor([index % length])


def _check_vocabulary(size: int, task: SequenceTask) -> None:
    """A size of -1 is TransformerLens's for one that is not set."""
    if size not in (-1, task.n_tokens):
        raise ValueError(
            f"The model predicts {size} tokens, and {type(task).__name__} has {task.n_tokens}. Use "
            "the task that it was trained on or, if it has others such as a start token, pass "
            "to_tokens=, to_predictions= and positions= to wrap."
        )
