"""Scoring whole answers, and whether greedy generation gives the right one, in a few passes.

The right answer's tokens are shown after the prompt, as a draft. As far as the model's own choices
agree with them, they are what it would have generated. If it spells the answer in another way, it
goes on from its own tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.batch import UNSETTLED, Grades, Labels, Rows
from factorlens.models.wrapped.logits import LogProbs
from factorlens.models.wrapped.prompts import padded
from factorlens.models.wrapped.spelling import Spelling

Drafts = Sequence[Sequence[int]]
Chosen = Int[Tensor, "row 1+draft"]
"""The model's choice after the prompt and after each drafted token."""
Reads = Int[Tensor, "row 1+draft"]
"""Where `LogProbs` has each prompt's, and then each drafted token's or else the last's."""
Exits = Int[Tensor, "row exit 2"]
_Exit = tuple[int, int]
"""After so many drafted tokens, a token to say. Below 0, it is any of `Spelling.ends[~token]`."""

_TOKENS_WORTH_A_PASS = 32
_NO_EXIT = (-1, 0)


class AnswerKey(NamedTuple):
    """All that grading needs of each prompt's wanted answer, worked out once.

    Attributes:
        n_tokens: Of the answer itself, which its draft starts with.
        endings: Every way to end the answer, such as with a stop token.
        partings: The tokens with which the rival answer leaves it, and does not end it.
    """

    labels: Int[Tensor, " row"]
    drafts: Int[Tensor, "row draft"]
    draft_lengths: Int[Tensor, " row"]
    n_tokens: Int[Tensor, " row"]
    endings: Exits
    partings: Exits

    @classmethod
    def of(cls, spelling: Spelling, wanted: Labels, rivals: Labels) -> "AnswerKey":
        pairs = torch.stack([wanted, rivals], -1).flatten(0, 1).tolist()
        drafts = [spelling.draft(label) for label, _ in pairs]
        return cls(
            wanted.flatten().cpu(),
            padded(drafts),
            torch.tensor(list(map(len, drafts))),
            torch.tensor([len(spelling.tokens[label]) for label, _ in pairs]),
            padded([_endings(spelling, label) or [_NO_EXIT] for label, _ in pairs], _NO_EXIT),
            padded([_partings(spelling, *pair) or [_NO_EXIT] for pair in pairs], _NO_EXIT),
        )

    def select(self, rows: Rows) -> "AnswerKey":
        key = AnswerKey(*(each[rows] for each in self))
        return key._replace(drafts=key.drafts[:, : int(key.draft_lengths.max())])

    def grades(self, spelling: Spelling, parts: Iterable[LogProbs], reads: Reads) -> Grades:
        """They have gradients. Of each part, only the few tokens that matter are kept."""
        device, exits = reads.device, torch.cat([self.endings, self.partings], 1)
        kept = torch.cat([self.drafts, exits[..., 1].clamp(min=0)], 1).unique().to(device)
        ends = [torch.tensor(each, dtype=torch.long, device=device) for each in spelling.ends]

        def reduced(part: LogProbs) -> tuple[Tensor, Tensor, Tensor]:
            known = (each[each < part.shape[1]] for each in ends)  # a model may lack added tokens
            of_ends = torch.stack([part.index_select(1, each).logsumexp(-1) for each in known], -1)
            return part.index_select(1, kept), of_ends, part.argmax(-1)

        log_probs, of_ends, chosen = map(torch.cat, zip(*map(reduced, parts), strict=True))

        def at_token(at: Reads, tokens: Int[Tensor, "row n"]) -> Float[Tensor, "row n"]:
            return log_probs[at, torch.searchsorted(kept, tokens.to(device).contiguous())]

        so_far = F.pad(at_token(reads[:, :-1], self.drafts).cumsum(1), (1, 0))

        def log_prob_of(exits: Exits) -> Float[Tensor, " row"]:
            steps, tokens = exits.to(device).unbind(-1)
            rows = torch.arange(len(exits), device=device)[:, None]
            at, is_one = reads[rows, steps], tokens >= 0
            last = at_token(at, tokens * is_one).where(is_one, of_ends[at, ~tokens * ~is_one])
            paths = so_far[rows, steps] + last
            return paths.where(steps >= 0, torch.finfo(paths.dtype).min).logsumexp(-1)

        return Grades(
            self._is_right(spelling, chosen[reads].cpu()).to(so_far),
            so_far.gather(1, self.n_tokens[:, None].to(device))[:, 0],
            log_prob_of(self.endings),
            log_prob_of(self.partings).exp(),
        )

    def _is_right(self, spelling: Spelling, chosen: Chosen) -> Float[Tensor, " row"]:
        """Rows that say the same, as many do in a sweep, are judged once."""
        n_agreeing = (chosen[:, :-1] == self.drafts).cumprod(1).sum(1).minimum(self.draft_lengths)
        last = chosen.gather(1, n_agreeing[:, None])[:, 0]
        said = torch.stack([self.labels, n_agreeing, last], 1)
        cases, which = said.unique(dim=0, return_inverse=True)
        found = [spelling.is_right(y, [*spelling.draft(y)[:n], t]) for y, n, t in cases.tolist()]
        return torch.tensor([UNSETTLED if each is None else float(each) for each in found])[which]


def _endings(spelling: Spelling, label: int) -> list[_Exit]:
    own, shown = spelling.tokens[label], spelling.as_shown(label)
    exits = [(len(own) + n, ~n) for n, each in enumerate(spelling.ends) if each]
    if (n := _n_shared(own, shown)) < min(len(own), len(shown)):
        exits.append((n, shown[n]))
    return exits


def _partings(spelling: Spelling, label: int, rival: int) -> list[_Exit]:
    own, other = spelling.tokens[label] + spelling.ending_tokens, spelling.as_shown(rival)
    if (n := _n_shared(own, other)) == min(len(own), len(other)):
        return []
    past_own, past_rival = (n - len(spelling.tokens[each]) for each in (label, rival))
    if past_own >= 0:
        return [] if other[n] in spelling.ends[past_own] else [(n, other[n])]
    tokens = {other[n]}
    if past_rival >= 0 and own[n] not in (ends := spelling.ends[past_rival]):
        tokens = {~past_rival} | tokens.difference(ends)
    return sorted({(n, token) for token in tokens} - set(_endings(spelling, label)))


def grade(
    spelling: Spelling,
    labels: Sequence[int],
    run: Callable[[Rows, Drafts], Chosen],
    passes: Callable[[Int[Tensor, " row"]], Sequence[Rows]],
) -> Float[Tensor, " row"]:
    """By generating until each answer is settled. `passes` groups rows by their drafts' lengths."""
    grades = torch.zeros(len(labels))
    drafts, is_first = dict(enumerate(map(spelling.draft, labels))), True
    while drafts:
        waiting, unsettled = torch.tensor(list(drafts)), {}
        for some in passes(torch.tensor(list(map(len, drafts.values())))):
            rows = waiting[some].tolist()
            choices = run(waiting[some], [drafts[row] for row in rows]).tolist()
            for row, chosen in zip(rows, choices, strict=True):
                # Later drafts are the model's own tokens, which rounding must not undo.
                n = _n_shared(drafts[row], chosen) if is_first else len(drafts[row])
                said = [*drafts[row][:n], chosen[n]]
                if (is_right := spelling.is_right(labels[row], said)) is None:
                    unsettled[row] = said
                grades[row] = bool(is_right)
        drafts, is_first = unsettled, False
    return grades


def _n_shared(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both start with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def of_like_length(n_drafted: Int[Tensor, " row"], most: int, n_tokens: int) -> list[Rows]:
    """The rows of each pass. A pass ends early where the padding would cost more than another."""
    lengths, order = n_drafted.sort(descending=True, stable=True)
    n_alike, passes, start = lengths.bincount()[lengths], [], 0
    while start < len(order):
        longest = int(lengths[start])
        some = slice(start, start + max(1, min(most, n_tokens // (1 + longest))))
        is_cheap = (longest - lengths[some]) * n_alike[some] <= _TOKENS_WORTH_A_PASS
        passes.append(order[start : start + int(is_cheap.cumprod(0).sum())])
        start += len(passes[-1])
    return passes
