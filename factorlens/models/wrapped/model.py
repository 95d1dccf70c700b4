"""The model protocol, for a model that is not ours."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.batch import Batch, Location
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import ABLATION_MODES
from factorlens.core.randomness import usual_defaults
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.models.fingerprints import quick_checksum
from factorlens.models.nn.lens import ActivationCache
from factorlens.models.nn.observers import is_observed
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.ablation import attention_outputs
from factorlens.models.wrapped.batch import WrappedBatch
from factorlens.models.wrapped.feeds import Feed
from factorlens.models.wrapped.language.checked_template import Prompting, locate_in_free_text
from factorlens.models.wrapped.language.prompt_feed import PromptFeed
from factorlens.models.wrapped.runner import Predictions, Runner
from factorlens.models.wrapped.untrained import UntrainedCopies, free_with

NameFilter = Callable[[str], bool]


class WrappedModel(Runner):
    """What `wrap` returns. It holds no weights, and leaves no hook on the model between calls.

    Attributes:
        model: The user's model itself.
        task: The task that it was wrapped for.
    """

    task: Task

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        feed: Callable[[Episodes], Feed],
        sites: Sequence[Site] | None,
        make_untrained: Callable[[int], nn.Module | None] | None,
    ) -> None:
        super().__init__(check_model(model), feed)
        self.task, self._sites, self._make_untrained = task, sites, make_untrained
        self._check_names(site.hook for site in sites or ())

    def prompts(self, episodes: Episodes) -> list[str]:
        """For a language model, the text that it gets for each query, with any start token."""
        if not isinstance(feed := self._feed(episodes), PromptFeed):
            raise TypeError("This model has no template, and so no prompts. Use to_tokens.")
        return feed.texts()

    def prepare(self, episodes: Episodes) -> Batch:
        """The episodes as this model takes them, with their tokens' roles. It runs nothing."""
        return WrappedBatch(self, episodes)

    def __call__(self, episodes: Episodes) -> Predictions:
        """The predictions of one forward pass, with the queries last."""
        return self._run(self._feed(episodes))

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The predictions for the queries alone, in several passes if that saves memory."""
        feed = self._feed(episodes)
        size = feed.episodes_per_pass() or len(episodes)
        # A hook may hold a value for each episode, so it has to see them all at once.
        if size >= len(episodes) or is_observed(*foreign.hook_points(self.model)):
            return self._answers(feed)
        return torch.cat([self(part) for part in episodes.batches(size)])[:, -episodes.n_query :]

    def run_with_hooks(
        self,
        episodes: Episodes,
        *,
        fwd_hooks: Iterable[tuple[str | NameFilter, Callable[..., Any]]] = (),
    ) -> Predictions:
        """The predictions with these hooks added. Each sees the name that it was added under."""
        hooks, required, points = [], [], self.hook_dict
        for name, function in fwd_hooks:
            if callable(name):
                # A filter may match one point of a bridge under several names.
                matches = {points[each]: each for each in points if name(each)}
                hooks += [(each, function) for each in matches.values()]
            else:
                hooks.append((name, function))
                required.append(name)
        return self._run_hooked(episodes, hooks, required)

    def run_with_cache(
        self, episodes: Episodes, *, names_filter: str | Sequence[str] | NameFilter | None = None
    ) -> tuple[Predictions, ActivationCache]:
        """The predictions and an `ActivationCache`. By default it leaves out the unembedding."""
        required: list[str] = []
        if names_filter is None:
            names = [name for name in self.hook_dict if "unembed" not in name]
        elif callable(names_filter):
            names = list(filter(names_filter, self.hook_dict))
        else:
            names = required = [names_filter] if isinstance(names_filter, str) else [*names_filter]
        cache: dict[str, Tensor] = {}

        def keep(value: Any, hook: Any) -> None:
            if isinstance(value, Tensor):
                cache[hook.name] = value.detach()

        predictions = self._run_hooked(episodes, [(name, keep) for name in names], required)
        model: Any = self.model
        return predictions, ActivationCache(cache, model)

    def default_sites(self) -> list[Site]:
        """Those given to `wrap`, or else the residual stream after each block."""
        if self._sites is not None:
            return list(self._sites)
        names = [name for name in self.hook_dict if name.endswith("hook_resid_post")]
        if not names:
            raise ValueError(
                "This model has no hook_resid_post to sweep by default. Pass sites= to the "
                "analysis or to wrap."
            )
        order = foreign.block_prefixes(self.hook_dict)
        rank = {prefix + "hook_resid_post": index for index, prefix in enumerate(order)}
        return [Site(name) for name in sorted(names, key=lambda name: rank.get(name, len(rank)))]

    @usual_defaults()
    def locate(self, site: Site, episodes: Episodes | None = None) -> Location:
        """A site's tokens in these episodes or, from inside a hook, in the running pass."""
        if episodes is not None:
            return self.prepare(episodes).locate(site)
        self._check_site(site)
        if (feed := self._running) is None:
            if isinstance(self._make_feed, Prompting):
                return locate_in_free_text(site)
            raise RuntimeError(
                "Outside a forward pass of the wrapped model, locate needs the episodes. Run "
                "hooks with the run_with_hooks of what wrap returned."
            )
        found = feed.locate(site)
        # With a row for each episode, a hook whose first axis is not the batch is refused.
        return found._replace(positions=found.positions.expand(feed.n_episodes, -1))

    @contextmanager
    def ablate_attention(self, mode: str = "zero") -> Iterator[None]:
        """Replace each `hook_attn_out` with zeros or, with `"identity"`, the output of `ln1`.

        It holds for passes of this object only, not for calls of the user's model itself.
        """
        check_name("ablation mode", mode, ABLATION_MODES)
        attention_outputs(self.model)
        before, self._ablation = self._ablation, mode
        try:
            yield
        finally:
            self._ablation = before

    def untrained(self, seed: int) -> "WrappedModel | None":
        """A model with fresh weights, wrapped alike, or `None` if there is no way to make one."""
        if self._make_untrained is None:
            return None
        seed %= 2**32  # NumPy takes no larger one
        # Most models draw their weights from global state.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            model = self._make_untrained(seed)
        if model is None and isinstance(self._make_untrained, UntrainedCopies):
            return None  # it has said why
        model = check_model(model)
        fresh = WrappedModel(model, self.task, self._make_feed, self._sites, self._make_untrained)
        if fresh.fingerprint() == self.fingerprint():
            raise ValueError(
                "The function given as untrained= returned this model's own weights. Build a new "
                "model in it, and load no weights."
            )
        fresh._ablation = self._ablation
        free_with(fresh, model)
        return fresh

    def fingerprint(self) -> str:
        """A checksum of the weights."""
        return quick_checksum(foreign.stored_weights(self.model))

    def __repr__(self) -> str:
        return f"wrap({type(self.model).__name__}, {self.task!r})"

    def _check_task(self, task: Task) -> None:
        if isinstance(self._make_feed, Prompting):
            self._make_feed.check_same_texts(task)

    def _check_head_outputs(self) -> None:
        if foreign.has_folded_value_biases(self.model):
            raise ValueError(
                "This model's value biases were folded into its output biases, so each head's "
                "output lacks a part that cannot be recovered. Load it again with "
                "fold_value_biases=False, or use task_vector."
            )

    def _can_stop_early(self) -> bool:
        return False  # a hook point might run twice, which only the whole pass shows

    def _run_hooked(
        self,
        episodes: Episodes,
        hooks: Sequence[tuple[str, Callable[..., Any]]],
        required: Sequence[str],
    ) -> Predictions:
        self._check_names(required)
        with foreign.attached(self.model, hooks) as ran:
            predictions = self(episodes)
        if idle := [name for name in required if name not in ran]:
            raise ValueError(
                f"{idle[0]} did not run. Some hook points have to be switched on in the model, "
                "such as hook_result with set_use_attn_result(True)."
            )
        return predictions

    def _check_names(self, names: Iterable[str]) -> None:
        points = self.hook_dict
        for name in names:
            check_name("hook", name, points)


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module) or not isinstance(getattr(model, "hook_dict", 0), Mapping):
        raise TypeError(
            "Expected a HookedRootModule, HookedTransformer or TransformerBridge, got "
            f"{type(model).__name__}. Load a Hugging Face model with "
            "TransformerBridge.boot_transformers, and end your own model's __init__ with "
            "self.setup()."
        )
    return model
