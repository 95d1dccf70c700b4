"""Prompts with the wanted answers after them, so that one pass scores whole answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import UNSETTLED, Answers, Grades, Labels
from factorlens.models.wrapped.language.grading import READ_AT_ONCE, generated, n_shared
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.language.prompts import Prompt
from factorlens.models.wrapped.language.spelling import Spelling

_LIKELY = 8  # tokens at a position, among which those that end an answer are looked for


class _Exit(NamedTuple):
    """A token that the model may say after so many of the drafted ones."""

    n_drafted: int
    token: int


class AnsweredFeed(PromptFeed):
    """It runs to `Grades`, which have gradients.

    Attributes:
        bare: The prompts alone.
    """

    def __init__(
        self,
        bare: PromptFeed,
        wanted: Labels,
        rivals: Labels,
        known_ends: dict[tuple[int, int], bool] | None = None,
    ) -> None:
        assert bare.spelling is not None
        self._spelling: Spelling = bare.spelling
        self.bare, self.wanted, self._rivals = bare, wanted, rivals
        self._drafts = [self._spelling.draft(label) for label in wanted.flatten().tolist()]
        self._known_ends = {} if known_ends is None else known_ends
        vars(self).update(vars(bare.with_drafts(self._drafts)))

    def select(self, rows: Int[Tensor, " batch"]) -> "AnsweredFeed":
        bare = self.bare.select(rows)
        return AnsweredFeed(bare, self.wanted[rows], self._rivals[rows], self._known_ends)

    def with_prompts(self, prompts: Sequence[Prompt]) -> "AnsweredFeed":
        bare = self.bare.with_prompts(prompts)
        return AnsweredFeed(bare, self.wanted, self._rivals, self._known_ends)

    def episodes_per_pass(self) -> int:
        return min(super().episodes_per_pass(), self._most_read)

    def groups(self, most: int, n_passes: int = 1) -> list[Int[Tensor, " batch"]]:
        return super().groups(min(most, n_passes * self._most_read), n_passes)

    def run(self, model: nn.Module, device: torch.device) -> Answers:
        log_probs, reads = self.log_probs(model, device), self.reads.to(device)
        padded = [[*each, *[0] * (self.n_drafted - len(each))] for each in self._drafts]
        of_drafts = log_probs[reads[:, :-1], torch.tensor(padded, dtype=torch.long, device=device)]
        so_far = F.pad(of_drafts.cumsum(1), (1, 0))
        chosen = log_probs.argmax(-1)[reads].tolist()
        likely = log_probs.detach().topk(min(_LIKELY, log_probs.shape[-1])).indices[reads].tolist()
        wanted, rivals = (each.flatten().tolist() for each in (self.wanted, self._rivals))

        def log_prob_of(exits: Sequence[Sequence[_Exit]]) -> Float[Tensor, " row"]:
            most = max(1, *map(len, exits))
            padded = [[*each, *[_Exit(-1, 0)] * (most - len(each))] for each in exits]
            steps, tokens = torch.tensor(padded, device=device).unbind(-1)
            rows = torch.arange(len(exits), device=device)[:, None]
            paths = so_far[rows, steps] + log_probs[reads[rows, steps], tokens]
            return paths.where(steps >= 0, torch.finfo(paths.dtype).min).logsumexp(-1)

        verdicts = [
            self._spelling.is_right(label, generated(draft, own))
            for label, draft, own in zip(wanted, self._drafts, chosen, strict=True)
        ]
        n_tokens = torch.tensor([[len(self._spelling.tokens[label])] for label in wanted])
        grades = Grades(
            so_far.new_tensor([UNSETTLED if each is None else each for each in verdicts]),
            so_far.gather(1, n_tokens.to(device))[:, 0],
            log_prob_of(list(map(self._ends, wanted, likely))),
            log_prob_of(list(map(self._partings, wanted, rivals, likely))).exp(),
        )
        return torch.stack(grades, -1).reshape(self.n_episodes, self.n_query, -1)

    @property
    def _most_read(self) -> int:
        if self.is_for_a_gpu:  # where the size of a pass allows for every logit
            return self.n_episodes
        return max(1, READ_AT_ONCE * self.n_episodes // int((1 + self.draft_lengths).sum()))

    def _ends(self, label: int, likely: Sequence[Sequence[int]]) -> list[_Exit]:
        """The template's own end of this answer, and the likely others, such as a stop token."""
        start, ending = len(self._spelling.tokens[label]), self._spelling.ending_tokens
        others = [
            _Exit(start + n, token)
            for n, usual in enumerate(ending)
            for token in likely[start + n]
            if token != usual and self._is_an_end(n, token)
        ]
        return [_Exit(start + len(ending) - 1, ending[-1]), *others]

    def _partings(self, label: int, rival: int, likely: Sequence[Sequence[int]]) -> list[_Exit]:
        """The tokens with which the rival answer leaves the wanted one."""
        ending = self._spelling.ending_tokens
        own, other = (self._spelling.tokens[each] + ending for each in (label, rival))
        if (n := n_shared(own, other)) == min(len(own), len(other)):
            return []
        tokens = {other[n]}
        if (n_past := n - len(self._spelling.tokens[rival])) >= 0:
            tokens |= {token for token in likely[n] if self._is_an_end(n_past, token)}
        taken = {_Exit(n, own[n]), *self._ends(label, likely)}
        return sorted({_Exit(n, token) for token in tokens} - taken)

    def _is_an_end(self, n_past: int, token: int) -> bool:
        """After an answer and so many tokens of the template's ending. Any answer shows it."""
        if (key := (n_past, token)) not in self._known_ends:
            said = [*self._spelling.tokens[0], *self._spelling.ending_tokens[:n_past], token]
            self._known_ends[key] = bool(self._spelling.is_right(0, said))
        return self._known_ends[key]
