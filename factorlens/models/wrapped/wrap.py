"""`wrap`: the analyses on other people's models."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from factorlens.core.episodes import Episodes
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import (
    Joint,
    Site,
    list_sites,
    plain_sites,
)
from factorlens.core.task import Task, check_task
from factorlens.models.wrapped.feeds import Feed, Functions, Positions
from factorlens.models.wrapped.language.checked_template import Prompting
from factorlens.models.wrapped.language.template import DEFAULT_TEMPLATE
from factorlens.models.wrapped.model import WrappedModel, check_model
from factorlens.models.wrapped.token_feed import TokenFeeding
from factorlens.models.wrapped.untrained import untrained_copies


def wrap(
    model: nn.Module,
    task: Task,
    *,
    to_tokens: Callable[[Episodes], Any] | None = None,
    to_predictions: Callable[[Any], Tensor] | None = None,
    positions: Positions | None = None,
    template: str | None = None,
    prefix: str = "",
    labels: Sequence[str] | None = None,
    sites: str | Site | Iterable[str | Site] | None = None,
    untrained: Callable[[int], nn.Module] | Literal[False] | None = None,
) -> WrappedModel:
    r"""Make someone else's model fit the analyses, without copying or moving it.

    Give `to_tokens` and `to_predictions` or, for a causal language model, at most a `template`.
    The result is a `Model`. Calling it, `run_with_hooks` and `run_with_cache` all take episodes.

    For a sequence task, a model from tokens to logits needs none of these.

    Args:
        model: A `HookedRootModule`, `HookedTransformer` or `TransformerBridge`.
        task: The task. For a template, it needs a method `texts(episodes)` that gives each
            episode's inputs as strings, the context's and then the queries'.
        to_tokens: From episodes to the model's input: a tensor, a tuple of arguments or a dict of
            keyword arguments. In these episodes `y_query` is all zeros.
        to_predictions: From the model's output to `[batch, n, d_out]`, with logits for class
            labels: a prediction for each query, or for each example and then each query.
        positions: The token indices of each role, such as `{"query": -1}`, or a function from
            episodes to such a dict. A role has one index for each of its examples, or a row of
            those for each episode. `"readout"`, which a bare hook name means, defaults to
            `"query"`.
        template: One example of a prompt, by default `" {x}: {y}\n"`, or `"chat"` for the
            tokenizer's chat template. The roles are found from it. Predictions are the log
            probabilities of the labels' first tokens, which must differ except in a `TextTask`.
        prefix: Text before the first example, such as an instruction. In a chat it is the system
            message or, if the chat template takes none, it opens the first turn.
        labels: For a template, the word for each class of y. By default `task.labels`.
        sites: What `sites=None` sweeps in an analysis. By default every `hook_resid_post`.
        untrained: From a seed to a new model of the same architecture with fresh weights. torch's
            global seed is set during the call. By default a `TransformerBridge` or
            `HookedTransformer` is built again from its configuration, and other models have no
            untrained control. `False` turns it off.
    """
    check_model(model)
    check_task(task)
    for name, function in (
        ("to_tokens", to_tokens),
        ("to_predictions", to_predictions),
        ("untrained", None if untrained is False else untrained),
    ):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    if isinstance(untrained, nn.Module):
        raise TypeError("untrained must be a function from a seed to a new model, not a model.")
    feed: Callable[[Episodes], Feed]
    if template is None and to_tokens is None and to_predictions is None and hasattr(task, "texts"):
        template = DEFAULT_TEMPLATE
    if template is not None:
        if any(each is not None for each in (to_tokens, to_predictions, positions)):
            raise TypeError(
                "A template takes the place of to_tokens, to_predictions and positions. Pass one "
                "or the others."
            )
        feed = Prompting(model, task, template, prefix, labels)
    elif isinstance(task, SequenceTask) and all(
        each is None for each in (to_tokens, to_predictions, positions, labels, prefix or None)
    ):
        feed = TokenFeeding(model, task)
    elif to_tokens is None or to_predictions is None:
        raise TypeError(
            "wrap needs both to_tokens= and to_predictions= or, for a language model, template=."
        )
    elif labels is not None:
        raise TypeError("labels= is for a template. Leave it out, and pick them in to_predictions.")
    elif prefix:
        raise TypeError("prefix= is for a template. Leave it out, and add the text in to_tokens.")
    else:
        feed = Functions(task, to_tokens, to_predictions, positions)
    listed = None if sites is None else list_sites(sites)
    if listed and any(isinstance(s, Joint) for s in listed):
        raise TypeError("wrap's sites are single ones. Give a Joint to the analysis instead.")
    fresh = untrained_copies(model) if untrained is None else untrained or None
    return WrappedModel(model, task, feed, plain_sites(listed) if listed else None, fresh)
