"""Tasks that a language model answers in its own words."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from jaxtyping import Bool, Float
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.task.base import Task
from factorlens.core.task.latents import Latents
from factorlens.core.variables import Categorical


class TextTask(Task):
    """A task whose answers are texts of any length, among all that a model could say.

    `y` is `Categorical(len(labels) + 1)`. Its last class stands for any other answer, and `g`
    gives that for an input that has no answer under these latents.

    Attributes:
        labels: The text of each answer.
        class_names: For a categorical latent, the name of each class, which `steer` and
            `function_vector` then accept.
        why_no_counterfactuals: If no two values of the latents can be swapped, the reason.
        giveaway: If the inputs alone tell something of the latents, a sentence that says so.
    """

    labels: Sequence[str]
    class_names: Mapping[str, Sequence[str]] = {}
    metric = "accuracy"
    why_no_counterfactuals: str | None = None
    giveaway: str | None = None

    @abstractmethod
    def texts(self, episodes: Episodes) -> Sequence[Sequence[str]]:
        """Each episode's inputs, the context's and then the queries'."""

    def can_swap(self, base: Latents, target: Latents) -> Bool[Tensor, " batch"] | None:
        """If not all latents have inputs in common, which of these pairs do.

        Latents are paired with themselves only if they can be with some others. When one side of
        a pair is drawn, `draw.counterpart` has the other side's latents.
        """
        return None

    def score(
        self, predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
    ) -> Float[Tensor, "batch n_query"]:
        """Whether the answer starts right. Labels with one first token have equal predictions."""
        return leads(predictions, episodes) * (
            own_prediction(predictions, episodes) > predictions[..., -1]
        )

    def _check_declaration(self) -> None:
        super()._check_declaration()
        if self.y != (needed := Categorical(len(self.labels) + 1)):
            raise ValueError(
                f"{type(self).__name__}'s y must be {needed}: a class for each label, and a last "
                f"one for any other answer. It is {self.y}."
            )


def own_prediction(
    predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """That for the right answer."""
    return predictions.gather(-1, episodes.y_query[..., None].long())[..., 0]


def leads(
    predictions: Float[Tensor, "batch n_query d_out"], episodes: Episodes
) -> Float[Tensor, "batch n_query"]:
    """Whether no label is ahead of the right answer."""
    return (own_prediction(predictions, episodes) >= predictions[..., :-1].amax(-1)).float()


def listed_texts(task: Task) -> list[list[str]]:
    """Those that the episodes' numbers stand for, as far as the task lists them."""
    listed = (getattr(task, name, None) for name in ("inputs", "labels"))
    return [list(each) for each in listed if isinstance(each, Sequence)]


def why_no_counterfactuals(task: Task) -> str | None:
    own = task.why_no_counterfactuals if isinstance(task, TextTask) else None
    return task.why_no_g or task.why_no_latents or own
