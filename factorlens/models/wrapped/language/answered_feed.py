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


class _Exit(NamedTuple):
    """A token that the model may say after so many of the drafted ones.

    Below 0, it stands for all of `Spelling.ends[~token]`.
    """

    n_drafted: int
    token: int


class AnsweredFeed(PromptFeed):
    """It runs to `Grades`, which have gradients.

    Attributes:
        bare: The prompts alone.
    """

    def __init__(self, bare: PromptFeed, wanted: Labels, rivals: Labels) -> None:
        assert bare.spelling is not None
        self._spelling: Spelling = bare.spelling
        self.bare, self.wanted, self._rivals = bare, wanted, rivals
        self._drafts = [self._spelling.draft(label) for label in wanted.flatten().tolist()]
        vars(self).update(vars(bare.with_drafts(self._drafts)))

    def select(self, rows: Int[Tensor, " batch"]) -> "AnsweredFeed":
        return AnsweredFeed(self.bare.select(rows), self.wanted[rows], self._rivals[rows])

    def with_prompts(self, prompts: Sequence[Prompt]) -> "AnsweredFeed":
        return AnsweredFeed(self.bare.with_prompts(prompts), self.wanted, self._rivals)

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
        ends = (torch.tensor(each, dtype=torch.long, device=device) for each in self._spelling.ends)
        known = (each[each < log_probs.shape[1]] for each in ends)  # a model may lack added tokens
        of_ends = torch.stack([log_probs.index_select(1, each).logsumexp(-1) for each in known], -1)
        wanted, rivals = (each.flatten().tolist() for each in (self.wanted, self._rivals))

        def log_prob_of(exits: Sequence[Sequence[_Exit]]) -> Float[Tensor, " row"]:
            most = max(1, *map(len, exits))
            padded = [[*each, *[_Exit(-1, 0)] * (most - len(each))] for each in exits]
            steps, tokens = torch.tensor(padded, device=device).unbind(-1)
            rows = torch.arange(len(exits), device=device)[:, None]
            at, is_one = reads[rows, steps], tokens >= 0
            last = log_probs[at, tokens * is_one].where(is_one, of_ends[at, ~tokens * ~is_one])
            paths = so_far[rows, steps] + last
            return paths.where(steps >= 0, torch.finfo(paths.dtype).min).logsumexp(-1)

        verdicts = [
            self._spelling.is_right(label, generated(draft, own))
            for label, draft, own in zip(wanted, self._drafts, chosen, strict=True)
        ]
        n_tokens = torch.tensor([[len(self._spelling.tokens[label])] for label in wanted])
        grades = Grades(
            so_far.new_tensor([UNSETTLED if each is None else each for each in verdicts]),
            so_far.gather(1, n_tokens.to(device))[:, 0],
            log_prob_of(list(map(self._ends, wanted))),
            log_prob_of(list(map(self._partings, wanted, rivals))).exp(),
        )
        return torch.stack(grades, -1).reshape(self.n_episodes, self.n_query, -1)

    @property
    def _most_read(self) -> int:
        if self.is_for_a_gpu:  # where the size of a pass allows for every logit
            return self.n_episodes
        return max(1, READ_AT_ONCE * self.n_episodes // int((1 + self.draft_lengths).sum()))

    def _ends(self, label: int) -> list[_Exit]:
        """Every way to end this answer, such as with a stop token."""
        own, shown = self._spelling.tokens[label], self._spelling.as_shown(label)
        exits = [_Exit(len(own) + n, ~n) for n, each in enumerate(self._spelling.ends) if each]
        if (n := n_shared(own, shown)) < min(len(own), len(shown)):
            exits.append(_Exit(n, shown[n]))
        return exits

    def _partings(self, label: int, rival: int) -> list[_Exit]:
        """The tokens with which the rival answer leaves the wanted one, and does not end it."""
        spelling = self._spelling
        own, other = spelling.tokens[label] + spelling.ending_tokens, spelling.as_shown(rival)
        if (n := n_shared(own, other)) == min(len(own), len(other)):
            return []
        past_own, past_rival = (n - len(spelling.tokens[each]) for each in (label, rival))
        if past_own >= 0:
            return [] if other[n] in spelling.ends[past_own] else [_Exit(n, other[n])]
        tokens = {other[n]}
        if past_rival >= 0 and own[n] not in (ends := spelling.ends[past_rival]):
            tokens = {~past_rival} | tokens.difference(ends)
        return sorted({_Exit(n, token) for token in tokens} - set(self._ends(label)))
