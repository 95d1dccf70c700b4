"""Hypotheses about what a model computes, and calls to them that find their mistakes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Integral
from typing import Self

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.core.checks import check_name, check_positive
from factorlens.core.episodes import Episodes
from factorlens.core.variables import Categorical, Values, Variable

Variables = Mapping[str, Shaped[Tensor, "batch ..."]]
Answers = Float[Tensor, "batch n_query d_out"]

_TRIAL_EPISODES = 16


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


def variables_of(algorithm: Algorithm, episodes: Episodes) -> Variables:
    # A copy, so that a function that works in place spoils nothing that the model will see.
    # Analyses turn autograd off, and an algorithm such as gradient descent may need it.
    with _noting(algorithm, episodes.n_context), torch.inference_mode(False), torch.enable_grad():
        variables = algorithm.summarise(episodes[:])
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"The summarise of {algorithm.name!r} must return a dict of tensors, got a "
            f"{type(variables).__name__}."
        )
    for name, values in variables.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (len(episodes),):
            raise ValueError(
                f"The variable {name!r} of {algorithm.name!r} must be a tensor with a row for each "
                f"of the {len(episodes)} episodes, got {_found(values)}."
            )
    if episodes.x_context.requires_grad or episodes.y_context.requires_grad:
        return variables
    return {name: values.detach() for name, values in variables.items()}


def answers_of(algorithm: Algorithm, variables: Variables, x_query: Values, y: Variable) -> Answers:
    with torch.inference_mode(False), torch.enable_grad():
        own = {name: values.detach().clone() for name, values in variables.items()}
        answers = algorithm.answer(own, x_query.clone(), **algorithm.settings)
    lead, classes = x_query.shape[:2], (y.n_classes,) if isinstance(y, Categorical) else ()
    flat = (*lead, y.width)
    shapes = [flat, (*lead, *y.shape, *classes), lead if y.width == 1 else flat]
    if not isinstance(answers, Tensor) or answers.shape not in shapes:
        raise ValueError(
            f"The answer of {algorithm.name!r} must be a tensor of shape {list(flat)}, which is "
            f"[batch, n_query, d_out] with logits for class labels, got {_found(answers)}."
        )
    return answers.detach().reshape(flat)


def checked_answers(
    algorithm: Algorithm, variables: Variables, episodes: Episodes, y: Variable
) -> Answers:
    with _noting(algorithm, episodes.n_context):
        answers = answers_of(algorithm, variables, episodes.x_query, y).double()
    if not as_means(answers, y).isfinite().all():
        raise ValueError(
            f"{algorithm.name!r} answers NaN or infinity with {episodes.n_context} examples. Make "
            "it answer at that length, or choose others with n_context= and context_lengths=."
        )
    return answers


def as_means(answers: Answers, y: Variable) -> Answers:
    """The values or, for class labels, their probabilities."""
    return y.unflatten(answers).softmax(-1).flatten(2) if isinstance(y, Categorical) else answers


def check_algorithm(algorithm: Algorithm, episodes: Episodes, y: Variable) -> None:
    """On a few of these episodes."""
    episodes = episodes[:_TRIAL_EPISODES]
    answers = checked_answers(algorithm, variables_of(algorithm, episodes), episodes, y)
    sum_to_one = ((y.unflatten(answers).sum(-1) - 1).abs() < 1e-4).all()
    if isinstance(y, Categorical) and (answers >= 0).all() and sum_to_one:
        raise ValueError(
            f"The answers of {algorithm.name!r} look like probabilities, and would be taken for "
            "logits. Return their .log()."
        )
    others = replace(episodes, y_query=episodes.y_query.roll(1, 0))
    again = checked_answers(algorithm, variables_of(algorithm, others), others, y)
    if not torch.allclose(answers, again, rtol=1e-4, atol=1e-6):
        raise ValueError(
            f"{algorithm.name!r} is random, or reads the right answers. Episodes.y includes them: "
            "use x_context and y_context."
        )


def _found(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


@contextmanager
def _noting(algorithm: Algorithm, n_context: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was in the algorithm {algorithm.name!r}, with {n_context} examples.")
        raise
