"""Feeding episodes to someone else's model, and running it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import Site
from factorlens.models.nn.lens import HookPoint
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.ablation import ablated, is_inside_attention
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.prompt_feed import PromptFeed

Predictions = Float[Tensor, "batch prediction d_out"]


class Runner:
    """The half of `WrappedModel` that its batches and shortcuts use."""

    model: nn.Module

    def __init__(self, model: nn.Module, feed: Callable[[Episodes], Feed]) -> None:
        self.model, self._make_feed = model, feed
        self._ablation: str | None = None
        self._running: Feed | None = None

    @property
    def hook_dict(self) -> Mapping[str, HookPoint]:
        return foreign.named_points(self.model)

    @property
    def device(self) -> torch.device:
        return foreign.input_device(self.model)

    def modules(self) -> Iterator[nn.Module]:
        return foreign.all_modules(self.model)

    def to_tokens(self, episodes: Episodes) -> Any:
        """The model's input, which holds no query label."""
        return self._feed(episodes).tokens(self.device)

    @usual_defaults()
    def _feed(self, episodes: Episodes) -> Feed:
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"A wrapped model takes Episodes, got {type(episodes).__name__}. For tokens, call "
                "the model itself, which is .model."
            )
        if not len(episodes) or not episodes.n_query:
            raise ValueError("The input has no query. Pass at least one episode, with n_query>=1.")
        if any(each.dtype == torch.float64 for each in islice(self.model.parameters(), 1)):
            episodes = episodes._map(_as_float64)
        return self._make_feed(episodes)

    def _run(self, feed: Feed) -> Predictions:
        with self._pass_of(feed):
            return feed.run(self.model, self.device)

    def _continued(self, feed: PromptFeed) -> Float[Tensor, "row 1+draft vocabulary"]:
        with self._pass_of(feed):
            return feed.log_probs(self.model, self.device)[feed.reads]

    @contextmanager
    def _pass_of(self, feed: Feed) -> Iterator[None]:
        outer, self._running = self._running, feed  # a hook may call the model
        try:
            with nullcontext() if self._ablation is None else ablated(self.model, self._ablation):
                yield
        finally:
            self._running = outer

    def _answers(self, feed: Feed) -> Float[Tensor, "batch n_query d_out"]:
        return self._run(feed)[:, -feed.n_query :]

    def _check_site(self, site: Site) -> None:
        points = self.hook_dict
        check_name("hook", site.hook, points)
        if not foreign.has_token_axis(points[site.hook]):
            raise ValueError(
                f"{site.hook} is not laid out as [batch, pos, ...], so it has no vector for one "
                "token. Choose another hook, such as hook_z or hook_resid_post."
            )
        if self._ablation is not None and is_inside_attention(self.model, points[site.hook]):
            raise ValueError(
                f"{site.hook} is inside attention, which is ablated. Choose a site in the "
                "residual stream or an MLP."
            )


def _as_float64(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
