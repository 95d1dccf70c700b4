"""A way to answer queries from a context, in two steps with named variables between them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Self

from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.core.checks import check_name, check_positive
from factorlens.core.episodes import Episodes

Variables = Mapping[str, Shaped[Tensor, "batch ..."]]


def _examples(episodes: Episodes) -> Variables:
    return {"x": episodes.x_context, "y": episodes.y_context}


@dataclass(frozen=True, eq=False, repr=False)
class Algorithm:
    """A candidate for what a model computes. Calling it on episodes gives its answers.

    Attributes:
        name: What tables and plots call it.
        summarise: Takes episodes to the algorithm's variables: a dict of tensors, each with a row
            for every episode. By default they are the examples, as `"x"` and `"y"`.
        answer: Takes the variables, `x_query` and the settings, by keyword, to answers in the form
            of a model's predictions: `[batch, n_query, d_out]`, with logits for class labels.
        settings: Positive numbers that a model may have chosen otherwise, such as a penalty or a
            step size. `compare` tunes them. An `int` stays one, so write `1.0` for a real number.
    """

    name: str
    _: KW_ONLY
    summarise: Callable[[Episodes], Variables] = _examples
    answer: Callable[..., Float[Tensor, "batch n_query d_out"]]
    settings: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"An algorithm's name must be some text, got {self.name!r}.")
        for role in ("summarise", "answer"):
            if not callable(function := getattr(self, role)):
                raise TypeError(f"{role} must be a function, got {function!r}.")
        if not isinstance(self.settings, Mapping):
            raise TypeError(
                f"settings must be a dict such as {{'penalty': 0.1}}, got {self.settings!r}."
            )
        checked = {}
        for name, value in self.settings.items():
            real = check_positive(f"The setting {name!r}", value)
            checked[name] = int(value) if isinstance(value, Integral) else real
        object.__setattr__(self, "settings", checked)

    def with_settings(self, **settings: float) -> Self:
        """The same algorithm with some settings changed."""
        for name, value in settings.items():
            check_name(f"setting of {self.name}", name, self.settings)
            if isinstance(self.settings[name], float):
                settings[name] = check_positive(f"The setting {name!r}", value)
        return replace(self, settings={**self.settings, **settings})

    def __call__(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        return self.answer(self.summarise(episodes), episodes.x_query, **self.settings)

    def __repr__(self) -> str:
        settings = f", settings={self.settings}" if self.settings else ""
        return f"Algorithm({self.name!r}{settings})"
