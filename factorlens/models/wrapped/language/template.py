"""The text around a prompt's examples."""

from string import Formatter
from typing import Any, NamedTuple, Self

DEFAULT_TEMPLATE = " {x}: {y}\n"
CHAT = "chat"

_MARKS = ("FIRSTX", "FIRSTY", "SECONDX", "SECONDY", "THIRDX")


class Template(NamedTuple):
    """A prompt is `prefix`, then `before`, x, `between`, y and `after` for each example."""

    prefix: str
    before: str
    between: str
    after: str

    @classmethod
    def of(cls, template: str, prefix: str, tokenizer: Any) -> Self:
        for name, text in (("template", template), ("prefix", prefix)):
            if not isinstance(text, str):
                raise TypeError(
                    f"{name} must be a string, as in template={DEFAULT_TEMPLATE!r}; got "
                    f"{type(text).__name__}."
                )
        return (
            cls(*_of_chat(tokenizer, prefix))
            if template == CHAT
            else cls(prefix, *_split(template))
        )

    @property
    def ending(self) -> str:
        """What shows that an answer is over, besides a line break and the end of the text."""
        first_line = (self.after + self.before).partition("\n")[0]
        own = self.after.partition("\n")[0].strip()
        return (
            own or first_line.strip() or ("\n" if "\n" in self.after + self.before else first_line)
        )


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


def _of_chat(tokenizer: Any, system: str) -> tuple[str, str, str, str]:
    """Each example is a turn of the user's and one of the assistant's."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"template={CHAT!r} needs a tokenizer with a chat template, and this one has none. "
            f"Load the model's instruction-tuned version, or pass one such as {DEFAULT_TEMPLATE!r}."
        )
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(_MARKS)]
    opening = [{"role": "system", "content": system}] if system else []
    rest = tokenizer.apply_chat_template(
        opening + turns, tokenize=False, add_generation_prompt=True
    )
    gaps = []
    for mark in _MARKS:
        gap, _, rest = rest.partition(mark)
        gaps.append(gap)
    prefix, between, after, *again = gaps
    if again != [between, after] or rest != between or not (between and after):
        raise ValueError(
            "This chat template does not write every turn alike, so it has no one form for an "
            "example. Write the turns out in template=, with {x} and {y}, and the rest in prefix=."
        )
    return prefix, "", between, after
