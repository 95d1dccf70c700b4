"""The tokens of free answers, and whether a model's own tokens spell one."""

import warnings
from collections.abc import Sequence
from typing import Any

from factorlens.models.wrapped.language.template import Template

_HALF_A_CHARACTER = "\ufffd"
_FEW_BLANK = 0.005
_SPARE_TOKENS = 4  # for spaces around an answer


class Spelling:
    """A prompt ends at the same token whatever the answer is, so that it gives none away.

    Attributes:
        cue: The text from the query to the prompt's end. A last space mostly goes to the answer.
        tokens: Those of each label, as they follow a prompt.
    """

    def __init__(
        self, template: Template, labels: Sequence[str], tokenizer: Any, sample: str
    ) -> None:
        self._labels, self._tokenizer, self._ending = labels, tokenizer, template.ending
        query, self.cue = template.before + sample, template.between.rstrip(" ")
        space = template.between[len(self.cue) :]
        self.tokens = self._following(query + self.cue, [space + label for label in labels])
        if all(map(self._starts_blank, self.tokens)):  # as digits do, for many tokenizers
            self.cue, self.tokens = (
                template.between,
                self._following(query + template.between, labels),
            )
        self._check_tokens()
        (self._ending_tokens,) = self._following(
            query + template.between + labels[0], [self._ending]
        )

    def draft(self, label: int) -> list[int]:
        """The tokens to show a model, after each of which a right answer has another."""
        return self.tokens[label] + self._ending_tokens[:-1]

    def is_right(self, label: int, said: Sequence[int]) -> bool | None:
        """`None` while it depends on what comes next."""
        answer, eos = self._labels[label], self._tokenizer.eos_token_id
        if eos in said:
            text = decode(self._tokenizer, said[: said.index(eos)]) + "\n"
        else:
            text = decode(self._tokenizer, said)
        text = text.lstrip(" ")
        if text.startswith(answer):
            rest = text[len(answer) :]
            trimmed = rest.lstrip(" ")
            if rest.startswith(self._ending) or trimmed.startswith((self._ending, "\n", "\r")):
                return True
            may_end_well = self._ending.startswith(trimmed.rstrip(_HALF_A_CHARACTER))
        else:
            may_end_well = answer.startswith(text.rstrip(_HALF_A_CHARACTER))
        most_tokens = len((answer + self._ending).encode()) + _SPARE_TOKENS
        return None if may_end_well and len(said) < most_tokens else False

    def _following(self, prompt: str, texts: Sequence[str]) -> list[list[int]]:
        """Where a text would merge with the prompt's last token, it is cut as after a new line."""
        found: dict[int, list[int]] = {}
        for before in (prompt, "\n", ""):
            left = [number for number in range(len(texts)) if number not in found]
            own, *wholes = self._encode([before, *(before + texts[number] for number in left)])
            for number, whole in zip(left, wholes, strict=True):
                if whole[: len(own)] == own:
                    found[number] = whole[len(own) :]
        return [found[number] for number in range(len(texts))]

    def _check_tokens(self) -> None:
        unknown = self._tokenizer.unk_token_id
        pairs = list(zip(self._labels, self.tokens, strict=True))
        if lost := [label for label, own in pairs if not own or unknown in own]:
            raise ValueError(
                f"The tokenizer cannot spell {len(lost)} of the answers, such as {lost[0]!r}. "
                "Leave those pairs out."
            )
        blank = [label for label, own in pairs if self._starts_blank(own)]
        if len(blank) > _FEW_BLANK * len(pairs):
            warnings.warn(
                f"{len(blank)} of {len(pairs)} answers, such as {blank[0]!r}, start with a token "
                "that is only a space, so scores of the first token cannot tell them apart. The "
                "accuracy of whole answers can. A template with no space before {y} avoids this.",
                stacklevel=2,
            )

    def _starts_blank(self, tokens: Sequence[int]) -> bool:
        return not decode(self._tokenizer, tokens[:1]).strip()

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, truncation=False)
        return list(encoded["input_ids"])


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
