"""The text around a prompt's examples."""

import re
from datetime import datetime
from string import Formatter
from typing import Any, NamedTuple, Self

DEFAULT_TEMPLATE = " {x}: {y}\n"
CHAT = "chat"

_MARKS = ("FIRSTX", "FIRSTY", "SECONDX", "SECONDY", "THIRDX", "THIRDY", "FOURTHX")
_INSTRUCTION = "INSTRUCTIONX"
_TODAY = datetime(2024, 7, 26)  # what Llama 3 says when it has no clock
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_WRITE_IT_OUT = "Write the turns out in template=, with {x} and {y}, and the rest in prefix=."


class Template(NamedTuple):
    """A prompt is `prefix`, then `before`, x, `between`, y and `after` for each example.

    The query stands between `before_query` and `after_query`, which only a chat sets apart.
    """

    prefix: str
    before: str
    between: str
    after: str
    before_query: str
    after_query: str

    @classmethod
    def of(cls, template: str, prefix: str, tokenizer: Any) -> Self:
        for name, text in (("template", template), ("prefix", prefix)):
            if not isinstance(text, str):
                raise TypeError(
                    f"{name} must be a string, as in template={DEFAULT_TEMPLATE!r}; got "
                    f"{type(text).__name__}."
                )
        if template == CHAT:
            return cls(*_of_chat(tokenizer, prefix))
        before, between, after = _split(template)
        return cls(prefix, before, between, after, before, between)

    @property
    def ending(self) -> str:
        """What shows that an answer is over, besides a line break and a stop token.

        It takes in the space that follows a mark, without which "3.5" would end after the 3.
        """
        line = (self.after + self.before).splitlines(keepends=True)[0]
        own = line[: len(self.after)].rstrip() or line.rstrip()
        return own + re.split(r"(?<=\s)", line[len(own) :])[0] if own else line.lstrip(" ") or " "

    def fitted(self, label: str) -> str:
        """Without a space at either end where the template has one already."""
        label = label.lstrip() if self.between[-1].isspace() else label
        return label.rstrip() if (self.after + self.before)[0].isspace() else label


def _split(template: str) -> tuple[str, str, str]:
    """The text before {x}, between {x} and {y}, and after {y}."""
    example = f"such as {DEFAULT_TEMPLATE!r}"
    pieces, fields = [""], []
    try:
        for literal, name, spec, conversion in Formatter().parse(template):
            pieces[-1] += literal
            if name is not None:
                fields.append(None if spec or conversion else name)
                pieces.append("")
    except ValueError:
        fields = []
    if fields != ["x", "y"]:
        raise ValueError(
            f"The template is one example, with {{x}} and then {{y}}, {example}, or else "
            f"{CHAT!r}. Double any other braces. Got {template!r}."
        )
    before, between, after = pieces
    if not between or not before + after:
        raise ValueError(
            f"In the template {template!r}, x and y run into each other. Separate them, and the "
            f"examples too, {example}."
        )
    return before, between, after


def _of_chat(tokenizer: Any, system: str) -> tuple[str, ...]:
    """Each example is a turn of the user's and one of the assistant's."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"template={CHAT!r} needs a tokenizer with a chat template, and this one has none. "
            f"Load the model's instruction-tuned version, or pass one such as {DEFAULT_TEMPLATE!r}."
        )
    if system and not _writes_system_messages(tokenizer):
        opening, *others = _of_chat(tokenizer, "")
        return f"{opening}{system}\n\n", *others
    prefix, between, after, *again, last, asked = _gaps(tokenizer, system)
    if again != [between, after, between] or not (between and after and last.startswith(after)):
        raise ValueError(
            "This chat template does not write every turn alike, so it has no one form for an "
            f"example. {_WRITE_IT_OUT}"
        )
    if between.startswith(asked):  # the rest, such as a space, opens each of the answers
        asked = between
    elif asked == _gaps(tokenizer, system, thinking=True)[-1]:
        raise ValueError(
            f"This chat template asks for an answer with {asked!r}, but its answers follow "
            f"{between!r}. If that makes the model think first, it cannot be switched off. "
            + _WRITE_IT_OUT
        )
    return prefix, "", between, after, last.removeprefix(after), asked


def _writes_system_messages(tokenizer: Any) -> bool:
    from jinja2 import TemplateError

    try:
        return _INSTRUCTION in "".join(_gaps(tokenizer, _INSTRUCTION))
    except TemplateError:
        return False


def _without_clock(source: str) -> str:
    """With one date for every day. A template takes no function, so its calls are replaced."""
    source = _CLOCK.sub(lambda call: call[1] + _TODAY.strftime(call[2]) + call[1], source)
    if "strftime_now(" in source:
        raise ValueError(
            f"This chat template writes the time, so results would vary. {_WRITE_IT_OUT}"
        )
    return source


def _gaps(tokenizer: Any, system: str, *, thinking: bool = False) -> list[str]:
    """What the chat template writes around the messages of three examples and a query."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(_MARKS)]
    rest = tokenizer.apply_chat_template(
        [{"role": "system", "content": system}, *turns] if system else turns,
        chat_template=_without_clock(tokenizer.get_chat_template()),
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=thinking,
    )
    gaps = []
    for mark in _MARKS:
        gap, _, rest = rest.partition(mark)
        gaps.append(gap)
    return [*gaps, rest]
