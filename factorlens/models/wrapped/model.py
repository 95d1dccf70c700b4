"""`wrap`: the model protocol, for a model that is not ours."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from factorlens.core.batch import FREE_TEXT, Location, Shortcut
from factorlens.core.checks import check_name
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import ABLATION_MODES
from factorlens.core.randomness import usual_defaults
from factorlens.core.sequences import SequenceTask
from factorlens.core.site import ROLES, Joint, Site, list_sites, plain_sites
from factorlens.core.task import Task, check_task
from factorlens.models import kept_hooks
from factorlens.models.nn.lens import ActivationCache, HookPoint, is_observed
from factorlens.models.wrapped import foreign
from factorlens.models.wrapped.batch import (
    FunctionBatch,
    Functions,
    Positions,
    SymbolBatch,
    WrappedBatch,
    check_sequence_model,
)
from factorlens.models.wrapped.hugging_face import DeviceMap, Name, bridge_to, check_current
from factorlens.models.wrapped.language import PromptBatch
from factorlens.models.wrapped.prompts import Prompter
from factorlens.models.wrapped.shortcut import find_shortcut
from factorlens.models.wrapped.spelling import decode
from factorlens.models.wrapped.template import DEFAULT_TEMPLATE
from factorlens.models.wrapped.untrained import UntrainedCopies, free_with

Hook = Callable[..., Any]
NameFilter = Callable[[str], bool]


def wrap(
    model: nn.Module | Name,
    task: Task,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    to_tokens: Callable[[Episodes], Any] | None = None,
    to_predictions: Callable[[Any], Tensor] | None = None,
    positions: Positions | None = None,
    template: str | None = None,
    prefix: str = "",
    labels: Sequence[str] | None = None,
    sites: str | Site | Iterable[str | Site] | None = None,
    untrained: Callable[[int], nn.Module] | Literal[False] | None = None,
) -> "WrappedModel":
    r"""Make someone else's model fit the analyses, without copying or changing it.

    `fl.wrap("EleutherAI/pythia-70m", task)` is enough for a causal language model and a text task.
    For other models, give `to_tokens` and `to_predictions`.
    The result is a `Model`. Calling it, `run_with_hooks` and `run_with_cache` all take episodes.

    For a sequence task, a model from tokens to logits needs none of these.

    Args:
        model: A causal language model's name on the Hugging Face Hub or its folder, a Hugging
            Face model, or a `HookedRootModule`, `HookedTransformer` or `TransformerBridge`.
        task: The task. For a template, it needs a method `texts(episodes)` that gives each
            episode's inputs as strings, the context's and then the queries'.
        dtype: Such as `"bfloat16"`. A name or a folder is loaded in float32 by default. For a
            Hugging Face model, another dtype or device than its own makes a copy.
        device: By default a name or a folder is loaded onto the GPU, if there is one.
        device_map: For a name or a folder that outgrows one device: `"auto"`, or a dict from
            modules to devices, `"cpu"` and `"disk"`, as `from_pretrained` takes it.
        revision: For a name, the branch, tag or commit.
        tokenizer: A Hugging Face tokenizer or its name. By default it is loaded by the model's.
        to_tokens: From episodes to the model's input: a tensor, a tuple of arguments or a dict of
            keyword arguments. In these episodes `y_query` is all zeros.
        to_predictions: From the model's output to `[batch, n, d_out]`, with logits for class
            labels: a prediction for each query, or for each example and then each query.
        positions: The token indices of the roles `"x"`, `"y"`, `"query"` and `"readout"`, such as
            `{"query": -1}`, or a function from episodes to such a dict. A role has one index for
            each of its examples, or a row of those for each episode. `"readout"`, which a bare
            hook name means, defaults to `"query"`.
        template: One example of a prompt, by default the task's `template` or else `" {x}: {y}\n"`,
            or `"chat"` for the tokenizer's chat template. The roles are found from it. Predictions
            are the log probabilities of the labels' first tokens, which must differ except in a
            `TextTask`.
        prefix: Text before the first example, such as an instruction. In a chat it is the system
            message or, if the chat template takes none, it opens the first turn.
        labels: For a template, the word for each class of y. By default `task.labels`.
        sites: What `sites=None` sweeps in an analysis. By default every `hook_resid_post`.
        untrained: From a seed to a new model of the same architecture with fresh weights. torch's
            global seed is set during the call. By default the model is built again from its
            configuration, and a plain `HookedRootModule` has no untrained control. `False` turns
            it off.
    """
    check_task(task)
    given = {"to_tokens": to_tokens, "to_predictions": to_predictions}
    for name, function in {**given, "untrained": None if untrained is False else untrained}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    if isinstance(untrained, nn.Module):
        raise TypeError("untrained must be a function from a seed to a new model, not a model.")
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "device_map": device_map}
    loading |= {"revision": revision, "tokenizer": tokenizer}
    if isinstance(model, str | os.PathLike) or foreign.is_pretrained(model):
        has_prompts = hasattr(task, "texts") and to_tokens is None
        model = bridge_to(model, needs_tokenizer=has_prompts, **loading)
    elif unused := [name for name, value in loading.items() if value is not None]:
        raise TypeError(
            f"{unused[0]}= is for a name, a folder or a Hugging Face model. A "
            f"{type(check_model(model)).__name__} is used as it is, so set that on the model."
        )
    model = check_model(model)
    feed: Functions | Prompter | None = None
    if template is None and to_tokens is None and to_predictions is None and hasattr(task, "texts"):
        template = getattr(task, "template", DEFAULT_TEMPLATE)
    if template is not None:
        if any(each is not None for each in (to_tokens, to_predictions, positions)):
            raise TypeError(
                "A template takes the place of to_tokens, to_predictions and positions. Pass one "
                "or the others."
            )
        feed = Prompter(model, task, template, prefix, labels)
    elif isinstance(task, SequenceTask) and all(
        each is None for each in (to_tokens, to_predictions, positions, labels, prefix or None)
    ):
        check_sequence_model(model, task)
    elif to_tokens is None or to_predictions is None:
        raise TypeError(
            "wrap needs both to_tokens= and to_predictions= or, for a language model, template=."
        )
    elif labels is not None:
        raise TypeError("labels= is for a template. Leave it out, and pick them in to_predictions.")
    elif prefix:
        raise TypeError("prefix= is for a template. Leave it out, and add the text in to_tokens.")
    else:
        feed = Functions(to_tokens, to_predictions, positions)
        _check_roles(positions, task)
    listed = None if sites is None else list_sites(sites)
    if listed and any(isinstance(s, Joint) for s in listed):
        raise TypeError("wrap's sites are single ones. Give a Joint to the analysis instead.")
    fresh: Callable[[int], nn.Module | None] | None = untrained or None
    if untrained is None and (foreign.is_bridge(model) or foreign.is_a(model, "HookedTransformer")):
        fresh = UntrainedCopies(model)
    return WrappedModel(model, task, feed, plain_sites(listed) if listed else None, fresh)


def _check_roles(positions: Positions | None, task: Task) -> None:
    """A function is tried on an episode. Its other faults show when an analysis calls it."""
    by_role: object = positions
    if callable(positions):
        with suppress(Exception):  # as when it is written for other episodes than the default
            by_role = positions(task.sample(1, seed=0))
    for role in by_role if isinstance(by_role, Mapping) else ():
        check_name("role in positions", role, ROLES)


@dataclass(eq=False, repr=False)
class WrappedModel:
    """What `wrap` returns. It holds no weights, and leaves no hook on the model between calls.

    Attributes:
        model: The user's model itself or, for one of Hugging Face's, a `TransformerBridge` to it.
        task: The task that it was wrapped for.
    """

    model: nn.Module
    task: Task
    _make_feed: Functions | Prompter | None  # a sequence model needs neither
    _sites: Sequence[Site] | None
    _make_untrained: Callable[[int], nn.Module | None] | None
    _ablation: str | None = None
    _running: WrappedBatch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._check_names(site.hook for site in self._sites or ())

    @property
    def hook_dict(self) -> Mapping[str, HookPoint]:
        return foreign.named_points(self.model)

    @property
    def device(self) -> torch.device:
        return foreign.input_device(self.model)

    def modules(self) -> Iterator[nn.Module]:
        return foreign.all_modules(self.model)

    @usual_defaults()
    def prepare(self, episodes: Episodes) -> WrappedBatch:
        """The episodes as this model takes them, with their tokens' roles. It runs nothing."""
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"A wrapped model takes Episodes, got {type(episodes).__name__}. For tokens, call "
                "the model itself, which is .model."
            )
        if not len(episodes) or not episodes.n_query:
            raise ValueError("The input has no query. Pass at least one episode, with n_query>=1.")
        check_current(self.model)
        if isinstance(feed := self._make_feed, Prompter):
            return PromptBatch(self, episodes, feed, feed(episodes))
        return SymbolBatch(self, episodes) if feed is None else FunctionBatch(self, episodes, feed)

    def to_tokens(self, episodes: Episodes) -> Any:
        """The model's input, which holds no query label."""
        return self.prepare(episodes).tokens()

    def prompts(self, episodes: Episodes) -> list[str]:
        """For a language model, the text that it gets for each query, with any start token."""
        if not isinstance(batch := self.prepare(episodes), PromptBatch):
            raise TypeError("This model has no template, and so no prompts. Use to_tokens.")
        rows = zip(batch.prompts.tokens.tolist(), batch.lengths.tolist(), strict=True)
        return [decode(batch.prompter.tokenizer, tokens[:length]) for tokens, length in rows]

    def __call__(self, episodes: Episodes) -> Predictions:
        """The predictions of one forward pass, with the queries last."""
        return self.prepare(episodes).run()

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The predictions for the queries alone, in several passes if that saves memory."""
        batch = self.prepare(episodes)
        size = batch.episodes_per_pass(len(episodes))
        # A hook may hold a value for each episode, so it has to see them all at once.
        if size >= len(episodes) or is_observed(*foreign.hook_points(self.model)):
            return batch.predict()
        return torch.cat([self.prepare(part).predict() for part in episodes.batches(size)])

    def run_with_hooks(
        self, episodes: Episodes, *, fwd_hooks: Iterable[tuple[str | NameFilter, Hook]] = ()
    ) -> Predictions:
        """The predictions with these hooks added. Each sees the name that it was added under."""
        given, points = list(fwd_hooks), self.hook_dict
        hooks = [(each, hook) for name, hook in given for each in foreign.matching(name, points)]
        return self._run_hooked(episodes, hooks, [name for name, _ in given if not callable(name)])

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
        return predictions, ActivationCache(cache, cast(Any, self.model))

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
        if (batch := self._running) is not None:
            found = batch.locate(site)
            # With a row for each episode, a hook whose first axis is not the batch is refused.
            return found._replace(positions=found.positions.expand(len(batch.episodes), -1))
        self._check_site(site)
        if not isinstance(self._make_feed, Prompter):
            raise RuntimeError(
                "Outside a forward pass of the wrapped model, locate needs the episodes. Run "
                "hooks with the run_with_hooks of what wrap returned."
            )
        return _locate_in_free_text(site)

    @contextmanager
    def ablate_attention(self, mode: str = "zero") -> Iterator[None]:
        """Replace each `hook_attn_out` with zeros or, with `"identity"`, the output of `ln1`.

        It holds for passes of this object only, not for calls of the user's model itself.
        """
        check_name("ablation mode", mode, ABLATION_MODES)
        foreign.attention_outputs(self.model)
        before, self._ablation = self._ablation, mode
        try:
            yield
        finally:
            self._ablation = before

    def untrained(self, seed: int) -> "WrappedModel | None":
        """A model with fresh weights, wrapped alike, or `None` if there is no way to make one."""
        return self._untrained(seed, to_read=False)

    def _untrained(self, seed: int, *, to_read: bool) -> "WrappedModel | None":
        make, seed = self._make_untrained, seed % 2**32  # NumPy takes no larger one
        if make is None:
            return None
        if isinstance(make, UntrainedCopies):
            if (model := make(seed, to_read=to_read)) is None:
                return None  # it has said why
            fresh = replace(self, model=model)
        else:
            # Most models draw their weights from global state.
            with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
                torch.manual_seed(seed)
                model = make(seed)
            if foreign.is_pretrained(model):
                model = bridge_to(model, tokenizer=getattr(self.model, "tokenizer", None))
            fresh = replace(self, model=check_model(model))
            if fresh.fingerprint() == self.fingerprint():
                raise ValueError(
                    "The function given as untrained= returned this model's own weights. Build a "
                    "new model in it, and load no weights."
                )
        kept_hooks.share(self, fresh)
        free_with(fresh, fresh.model)
        return fresh

    def fingerprint(self) -> str:
        """A checksum of the weights."""
        return foreign.quick_checksum(foreign.stored_weights(self.model))

    def __repr__(self) -> str:
        return f"wrap({self._origin['Model']}, {self.task!r})"

    @property
    def _origin(self) -> dict[str, str]:
        """What results record of the model and its prompts."""
        cfg, feed = getattr(self.model, "cfg", None), self._make_feed
        name = getattr(cfg, "model_name", None)  # TransformerLens calls a nameless one "custom"
        found = {"Model": type(self.model).__name__ if name in (None, "custom") else str(name)}
        if revision := getattr(cfg, "revision", None):
            found["Revision"] = str(revision)
        return found | (feed.origin if isinstance(feed, Prompter) else {})

    @property
    def _running_input(self) -> Episodes | None:
        return None if self._running is None else self._running.episodes

    def _check_task(self, task: Task) -> None:
        if isinstance(self._make_feed, Prompter):
            self._make_feed.check_same_texts(task)

    def _check_head_outputs(self) -> None:
        if foreign.has_folded_value_biases(self.model):
            raise ValueError(
                "This model's value biases were folded into its output biases, so each head's "
                "output lacks a part that cannot be recovered. Load it again with "
                "fold_value_biases=False, or use task_vector."
            )

    def _can_stop_early(self) -> bool:
        return not foreign.observed_modules(self.model)

    def _run(self, batch: WrappedBatch, forward: Callable[[], Tensor]) -> Tensor:
        """Every pass runs in this method, since hooks for free text look for one on the stack."""
        outer, self._running, mode = self._running, batch, self._ablation  # a hook may call it
        try:
            with nullcontext() if mode is None else foreign.ablated(self.model, mode):
                return forward()
        finally:
            self._running = outer

    def _shortcut(self, batch: WrappedBatch, sites: Sequence[Site]) -> Shortcut | None:
        # An ablated pass checks that every block was ablated, so it can skip none.
        return find_shortcut(batch, sites) if self._ablation is None else None

    def _run_hooked(
        self, episodes: Episodes, hooks: Sequence[tuple[str, Hook]], required: Sequence[str]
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

    def _check_site(self, site: Site) -> None:
        check_name("hook", site.hook, points := self.hook_dict)
        if not foreign.has_token_axis(point := points[site.hook]):
            raise ValueError(
                f"{site.hook} is not laid out as [batch, pos, ...], so it has no vector for one "
                "token. Choose another hook, such as hook_z or hook_resid_post."
            )
        if self._ablation is not None and foreign.is_inside_attention(self.model, point):
            raise ValueError(
                f"{site.hook} is inside attention, which is ablated. Choose a site in the "
                "residual stream or an MLP."
            )


def _locate_in_free_text(site: Site) -> Location:
    """In a pass of the user's model itself, of which only the last token has a known role."""
    position = "readout" if site.position is None else site.position
    if isinstance(position, str) and position != "readout":
        raise RuntimeError(
            f"Outside a forward pass of the wrapped model, no token has the role {position!r}. Run "
            "hooks with the run_with_hooks of what wrap returned, or give locate the episodes."
        )
    indices = torch.tensor(-1 if position == "readout" else position).reshape(1, -1)
    items = torch.full_like(indices[0], FREE_TEXT)
    return Location(replace(site, position=position), indices, items)


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module) or not isinstance(getattr(model, "hook_dict", 0), Mapping):
        raise TypeError(
            "Expected a name, a folder, a Hugging Face model, or a HookedRootModule, "
            f"HookedTransformer or TransformerBridge, got {type(model).__name__}. End your own "
            "model's __init__ with self.setup(), and call a PEFT model's merge_and_unload()."
        )
    return model
