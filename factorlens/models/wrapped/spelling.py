"""The tokens of free answers, and whether a model's own tokens spell one."""

import re
import warnings
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from factorlens.models.wrapped.template import Template

_HALF_A_CHARACTER = "\ufffd"
_FEW_BLANK = 0.005
_SPARE_TOKENS = 4  # for spaces around an answer
_ALSO_IN_WORDS = (".", ",")  # as in "U.S" and "3,000"
_LONGEST_WORD = 16  # in tokens


class Spelling:
    """A prompt ends at the same token whatever the answer is, so that it gives none away.

    Attributes:
        cue: The text from the query to the prompt's end. A last space mostly goes to the answer.
        tokens: Those of each label, as they follow a prompt.
        ending_tokens: Those that end an answer in the examples, up to any stop token.
    """

    def __init__(
        self,
        template: Template,
        labels: Sequence[str],
        tokenizer: Any,
        sample: str,
        stops: Collection[int] = (),
    ) -> None:
        """`stops` end a text, as the tokenizer's own end token does."""
        self._labels, self._tokenizer, self._ending = labels, tokenizer, template.ending
        self._in_order = sorted(label.strip(" ") for label in labels)
        self._between = template.between.rstrip(" ") or " "
        query, asked = template.before_query + sample, template.after_query
        for cue in (asked.rstrip(" "), asked):
            self.cue, self._prompt, self._space = cue, query + cue, asked[len(cue) :]
            self.tokens = self._following(self._prompt, [self._space + each for each in labels])
            if not all(map(self._starts_blank, self.tokens)):  # as digits do, for many tokenizers
                break
        self._check_tokens()
        (ending,) = self._following(query + asked + labels[0], [self._ending])
        self._stops = {tokenizer.eos_token_id, *stops}
        is_special = ending and ending[0] in tokenizer.added_tokens_decoder
        if is_special and not self._starts_blank(ending):
            self._stops.add(ending[0])  # such as the token that ends a turn
        self.ending_tokens = ending[: len(self._before_stop(ending)) + 1]

    def draft(self, label: int) -> list[int]:
        """The tokens to show a model, after each of which a right answer has another."""
        return self.tokens[label] + self.ending_tokens[:-1]

    def as_shown(self, label: int) -> list[int]:
        """With its ending, as in an example, where one token may hold some of both: "?\\n"."""
        if label not in self._shown:
            text, own = self._space + self._labels[label] + self._ending, self.tokens[label]
            (joint,) = self._following(self._prompt, [text])
            is_merged = joint[: len(own)] != own and joint[: len(own) - 1] == own[:-1]
            self._shown[label] = joint if is_merged else own + self.ending_tokens
        return self._shown[label]

    @cached_property
    def _shown(self) -> dict[int, list[int]]:
        """As a `cached_property`, it is left out of the digest by which a run knows its model."""
        return {}

    @cached_property
    def ends(self) -> list[list[int]]:
        """In place of each of the `ending_tokens`, all tokens that end an answer there."""
        label = min(range(len(self.tokens)), key=lambda each: len(self.tokens[each]))
        answer, found = self._labels[label].strip(" "), []
        for n, usual in enumerate(self.ending_tokens):
            said = self.tokens[label] + self.ending_tokens[:n]
            texts = self._tokenizer.backend_tokenizer.decode_batch(
                [[*said, token] for token in range(len(self._tokenizer))], skip_special_tokens=False
            )
            own = {t for t, x in enumerate(texts) if self._says(answer, x.lstrip(" "), len(said))}
            own |= {token for token in self._stops if token is not None}
            is_last = n == len(self.ending_tokens) - 1
            found.append(sorted(own | {usual} if is_last else own - {usual}))
        return found

    def is_right(self, label: int, said: Sequence[int]) -> bool | None:
        """`None` while it depends on what comes next."""
        own, answer = self._before_stop(said), self._labels[label].strip(" ")
        text = decode(self._tokenizer, own).lstrip(" ")
        text += "\n" * (is_over := len(own) < len(said))
        if not (is_said := self._says(answer, text, len(said))):
            return False if is_over else is_said
        # Where examples end in ", ", "Washington, D.C." starts as "Washington" does.
        start = answer + self._ending
        first, last = (bisect_left(self._in_order, each) for each in (start, start + "\U0010ffff"))
        longer = [self._says(each, text, len(said)) for each in self._in_order[first:last]]
        return False if any(longer) else None if None in longer and not is_over else True

    def _says(self, answer: str, text: str, n_tokens: int) -> bool | None:
        """Whether the text is this answer and then its end."""
        ending, mark = self._ending, self._ending.strip()
        n_spare = len((answer + ending).encode()) + _SPARE_TOKENS - n_tokens
        if not text.startswith(answer):
            may_be = answer.startswith(text.rstrip(_HALF_A_CHARACTER))
            return None if n_spare > 0 and may_be else False
        rest = text[len(answer) :]
        trimmed = rest.lstrip(" ")
        if ending[0] == " " and rest[:1].isalnum():
            return False
        if trimmed.removeprefix(mark).lstrip(" ").startswith(("\n", "\r")):
            return True
        if ending in _ALSO_IN_WORDS and rest.startswith(ending):
            is_new = self._starts_an_example(rest[1:])
            return True if is_new is None and n_spare < -_LONGEST_WORD else is_new
        if rest.startswith(ending) or (mark and trimmed.startswith(ending.lstrip(" "))):
            return True
        may_end = mark.startswith(trimmed.rstrip(" " + _HALF_A_CHARACTER))
        return None if n_spare > 0 and may_end else False

    def _starts_an_example(self, text: str) -> bool | None:
        """After a bare "." or ",", a word is the next input only if it is asked about."""
        word, *later = re.split(f"[\r\n{self._ending}]", text, maxsplit=1)
        if (text and not text[0].isalnum()) or 0 <= text.find(self._between) <= len(word):
            return True
        return False if later else None

    def _before_stop(self, tokens: Sequence[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self._stops, tokens))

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
                "that is only a space. Whole answers are scored rightly, but metric='first_token' "
                "cannot tell these apart. A template with no space before {y} avoids this.",
                stacklevel=2,
            )

    def _starts_blank(self, tokens: Sequence[int]) -> bool:
        return not decode(self._tokenizer, tokens[:1]).strip()

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer(list(texts), add_special_tokens=False, truncation=False)
        return list(encoded["input_ids"])


def decode(tokenizer: Any, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
