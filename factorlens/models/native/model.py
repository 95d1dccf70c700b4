"""What all of our architectures share: the forward pass, the model protocol and the short path."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Generator, Tensor, nn

from factorlens.core import storage
from factorlens.core.batch import Answers, Batch, Location, Rows, Start, locate_in_row
from factorlens.core.checks import check_name
from factorlens.core.definition import Predictions
from factorlens.core.episodes import Episodes, sent
from factorlens.core.protocol import ABLATION_MODES
from factorlens.core.randomness import seeded_generator, users_defaults, usual_defaults
from factorlens.core.registry import describe_task, task_tensors
from factorlens.core.site import AnySite, Site
from factorlens.core.task import Task, TextTask, listed_texts
from factorlens.core.variables import variable_to_json
from factorlens.models import kept_hooks
from factorlens.models.native.tokens import Layout, Tokenizer, Tokens
from factorlens.models.nn.blocks import Block, Blocks, Mask, Mixer, Residual, Unembed, make_norm
from factorlens.models.nn.config import ModelConfig, Sizes
from factorlens.models.nn.lens import HookPoint, LensModule, is_observed, is_plain
from factorlens.models.passes import TOKENS_ON_A_GPU, Recording, agree, tokens_that_fit

Loss = Float[Tensor, ""] | float
RolesAndItems = tuple[Mapping[str, Sequence[int]], Sequence[int]]
"""Along one hook's position axis: each role's tokens, the natural role first, and their items."""

_TOKENS_PER_PASS = 4096  # on a CPU, more are slower, because they outgrow its caches
_IN_STACK = ("blocks.", "ln_final.")  # the hooks whose first tokens the short path may skip


class UnavailableVariantError(ValueError):
    """The task cannot supply what a variant of a model is given."""


class Tail(NamedTuple):
    """The last tokens of `blocks`, which the answers come from: the queries, or the readout token.

    Attributes:
        first_block: From this block on, a change to them reaches the answers through them alone.
        mask: That of the whole sequence.
    """

    first_block: int
    n_tokens: int
    mask: Mask


class HookedModel(LensModule):
    """An in-context learner that works with TransformerLens's tools. `make_model` builds one.

    Attributes:
        cfg: Its configuration.
        task: The task that it was made for or last trained on.
        kind: The architecture's name.
        causal: Whether it also predicts each context example from those before it.
    """

    task: Task
    kind: ClassVar[str]
    causal: ClassVar[bool] = False
    _config_class: ClassVar[type[ModelConfig]] = ModelConfig
    _sizes: ClassVar[Sizes]

    def __init__(self, cfg: ModelConfig, task: Task) -> None:
        super().__init__()
        self.cfg, self.task = cfg, task
        self._tokenizer = self._make_tokenizer()
        self._ablation: str | None = None
        self._running_layout: Layout | None = None
        self._running_input: Episodes | Tokens | None = None
        self._skipped_tokens = 0
        self._kept: dict[str, Any] | None = None  # for `_extra_loss`; a hook could not be compiled
        generator = seeded_generator(cfg.seed, "weights")
        self.embed = self._tokenizer.make_embed(cfg.d_model, generator)
        self.hook_embed = HookPoint()
        self.blocks = self._make_blocks(generator)
        self.ln_final = make_norm(cfg)
        self._add_parts(generator)
        self._made_for = dict(self._built_around(task))
        self._parts_as_built = tuple(self.modules())[1:]
        self.setup()
        self.eval()

    def forward(self, input: Episodes | Tokens, *, check_values: bool = True) -> Predictions:
        """Predictions with the queries last: values, or logits for class labels.

        Args:
            input: Episodes, or the tokens of `to_tokens`.
            check_values: Look for NaN and out-of-range labels in episodes. It makes the host
                wait for the device, so training turns it off.
        """
        if isinstance(input, Episodes):
            tokens = self._encode(input, check_values=check_values)
            layout = self._tokenizer.layout(input)
        elif isinstance(input, Tensor):
            tokens, layout = input, self._tokenizer.read_layout(input)
        else:
            raise TypeError(f"A model takes Episodes or tokens, got {type(input).__name__}.")
        self._check_context(layout.n_context)
        if layout.n_query == 0:
            raise ValueError("The input has no query. Sample with n_query=1 or more.")
        outer, self._running_input = self._running_input, input  # a hook may call the model
        try:
            return self._pass(layout, 0, lambda: self._compute(self.embed.placed(tokens), layout))
        finally:
            self._running_input = outer

    def to_tokens(self, episodes: Episodes) -> Tokens:
        """The model's input as one tensor, with the positions last. It holds no query label."""
        return self.embed.placed(self._encode(episodes, check_values=True))

    def predict(self, episodes: Episodes) -> Float[Tensor, "batch n_query d_out"]:
        """The predictions for the queries alone."""
        with users_defaults():  # for their hooks
            predictions: Predictions = self(episodes)
        return predictions[:, -episodes.n_query :]

    def prepare(self, episodes: Episodes) -> Batch:
        """The episodes as this model takes them, with their tokens' roles. It runs nothing."""
        return NativeBatch(self, episodes)

    def default_sites(self) -> list[Site]:
        """The residual stream after each of `blocks`, and the bottleneck if there is one."""
        return [Site(f"blocks.{layer}.hook_resid_post") for layer in range(self.cfg.n_layers)]

    @usual_defaults()
    def locate(self, site: Site, episodes: Episodes | None = None) -> Location:
        """A site's tokens in these episodes or, from inside a hook, in the running pass."""
        layout = self._running_layout if episodes is None else self._tokenizer.layout(episodes)
        if layout is None:
            raise RuntimeError("Outside a forward pass, locate needs the episodes.")
        check_name("hook", site.hook, self.hook_dict)
        found = locate_in_row(site, *self._position_axis(site.hook, layout))
        if episodes is None and self._skipped_tokens and site.hook.startswith(_IN_STACK):
            return found._replace(positions=found.positions - self._skipped_tokens)
        return found

    @contextmanager
    def ablate_attention(self, mode: str = "zero") -> Iterator[None]:
        """Cut every token off from the others. Hooks inside attention do not run meanwhile.

        Args:
            mode: With `"zero"` attention outputs nothing. With `"identity"` it passes its
                normalised input through, as in the code of Fu et al. In an LSTM, both start
                every token from an empty state.
        """
        check_name("ablation mode", mode, ABLATION_MODES)
        before = self.ablation
        self._set_ablation(mode)
        try:
            yield
        finally:
            self._set_ablation(before)

    @property
    def ablation(self) -> str | None:
        """The mode of the `ablate_attention` in force, if any."""
        return self._ablation

    def untrained(self, seed: int) -> Self:
        """The same architecture with fresh weights, any ablation, and only the hooks of `train`."""
        with usual_defaults():
            fresh = self._random_twin(replace(self.cfg, seed=seed)).to(self.embed.W_E)
        fresh._set_ablation(self.ablation)
        kept_hooks.share(self, fresh)
        return fresh

    def fingerprint(self) -> str:
        """A checksum of the weights."""
        return storage.checksum(self.state_dict())

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens. If the model has hooks, that asks for them again."""
        tensors = {**self.state_dict(), **task_tensors(self.task)}
        storage.save(path, "model", self._describe(), tensors, overwrite=overwrite)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        kept_hooks.put_on(self, kept_hooks.on(self))  # a deep copy's would watch the original

    # What an architecture fills in. Only `_compute` has no default.

    def _make_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.task.x, self.task.y, interleaved=self.causal, latents={})

    def _make_blocks(self, generator: Generator) -> nn.ModuleList:
        return Blocks(Block(self.cfg, generator) for _ in range(self.cfg.n_layers))

    def _add_parts(self, generator: Generator) -> None:
        """Add the architecture's own modules."""
        self.unembed = Unembed(self.cfg.d_model, self.task.y.width, generator)

    def _random_twin(self, cfg: Any) -> Self:
        return type(self)(cfg, self.task)

    def _encode(self, episodes: Episodes, *, check_values: bool) -> Tokens:
        return self._tokenizer.encode(episodes, check_values=check_values)

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        raise NotImplementedError

    def _tail(self, layout: Layout) -> Tail | None:
        """What the short path needs to know."""
        return None

    def _answer(self, tail: Residual, queries: Tokens) -> Predictions:
        """The queries' outputs, from the tail's final residual stream."""
        return self.unembed(tail)

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        return layout.roles, layout.items

    def _built_around(self, task: Task) -> Mapping[str, object]:
        """Those of a task's latents and factors that give the model its shape."""
        return {}

    def _extra_loss(self, kept: Mapping[str, Any], episodes: Episodes) -> Loss:
        """What the model adds to the task's loss, from what the pass gave to `_keep`."""
        return 0.0

    # What the architectures and the rest of the package use.

    def _pass(self, layout: Layout, skipped: int, compute: Callable[[], Tensor]) -> Predictions:
        """Tell `locate` about the pass. torch 2.6 could not compile a context manager here."""
        outer = self._running_layout, self._skipped_tokens  # a hook may call the model
        self._running_layout, self._skipped_tokens = layout, skipped
        try:
            return self._tokenizer.y.from_standard(compute())
        finally:
            self._running_layout, self._skipped_tokens = outer

    def _transform(self, resid: Residual, mask: Mask, first: int = 0) -> Residual:
        """The final residual stream at the positions from `first` on."""
        unread = self._n_unread(first)
        normalized: Residual = self.ln_final(self.blocks(resid, mask, unread))
        return normalized[:, first - unread :]

    def _n_unread(self, first: int) -> int:
        """How many positions the last block can leave out, since nothing would see them."""
        parts = [self.blocks, *self.ln_final.modules()]
        # As a truth value, torch 2.6 would compile `first` anew for each length.
        is_unseen = first > 0 and len(self.blocks) and is_plain(*parts, *self.blocks[-1].modules())
        return first if is_unseen else 0

    def _keep(self, **values: Any) -> None:
        if self._kept is not None:
            self._kept.update(values)

    def _keeping(self, episodes: Episodes) -> tuple[Predictions, dict[str, Any]]:
        self._kept = {}
        try:
            return self(episodes, check_values=False), self._kept
        finally:
            self._kept = None

    def _training_pass(self, episodes: Episodes) -> tuple[Predictions, Loss]:
        predictions, kept = self._keeping(episodes)
        return predictions, self._extra_loss(kept, episodes)

    def _set_ablation(self, mode: str | None) -> None:
        self._ablation = mode
        for part in self.modules():
            if isinstance(part, Mixer):
                part.ablation = mode

    def _is_as_built(self) -> bool:
        """Whether it has no hooks, and none of its parts or methods has been replaced."""
        modules = tuple(self.modules())
        return (
            type(self).__module__.startswith("factorlens.")
            and modules[1:] == self._parts_as_built
            and not is_observed(*modules)
            and not any(callable(getattr(type(self), name, None)) for name in vars(self))
        )

    _can_stop_early = _is_as_built

    def _check_latents(self, task: Task) -> None:
        own, offered = self._made_for, self._built_around(task)
        if list(own.items()) != list(offered.items()):
            raise ValueError(
                f"The model is built around the latents or factors {own}, but {task} has "
                f"{offered}. Make the model for this task."
            )

    def _check_context(self, n_context: int) -> None:
        """Raise unless the model accepts a context of this length."""
        if n_context == 0 and not self.causal:
            raise ValueError(
                f"The context is empty, and the {self.kind} model needs at least one example. "
                "Use n_context=1 or more, or a causal model such as gpt2."
            )
        if self.cfg.max_context is not None and n_context > self.cfg.max_context:
            raise ValueError(
                f"The context is too long: {n_context} examples, where this model's max_context "
                f"is {self.cfg.max_context}. Shorten it, or pass max_context= to make_model."
            )

    def _check_task(self, task: Task) -> None:
        """It reads the episodes' own numbers, so they must mean what they did in training."""
        if task is (own := self.task) or type(task) is not type(own):
            return
        if isinstance(task, TextTask) and listed_texts(task) != listed_texts(own):
            cause = "numbers its texts"
        elif getattr(task, "vocabulary", None) != getattr(own, "vocabulary", None):
            cause = "numbers its words"
        elif (fitted := own.fitted_tensors()) and not _are_equal(fitted, task.fitted_tensors()):
            cause = "encodes its items"
        else:
            return
        raise ValueError(
            f"This task {cause} differently from the model's own, so the model would misread its "
            "episodes. Use model.task, or train the model on this task."
        )

    def _describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON."""
        return {
            "kind": self.kind,
            "config": self.cfg.to_dict(),
            "x": variable_to_json(self.task.x),
            "y": variable_to_json(self._tokenizer.y),
            "task": describe_task(self.task),
            "hooks": kept_hooks.places(self),
        }


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(each.cpu(), second[name].cpu()) for name, each in first.items()
    )


class NativeBatch(Batch):
    has_fixed_layout = True

    def __init__(self, model: HookedModel, episodes: Episodes) -> None:
        self.model, self.episodes, self.layout = model, episodes, model._tokenizer.layout(episodes)

    def tokens(self) -> Tokens:
        return self.model.to_tokens(self.episodes)

    def locate(self, site: Site) -> Location:
        return self.model.locate(site, self.episodes)

    def answers(self, rows: Rows) -> Answers:
        return self.model.predict(self.episodes[rows])

    def episodes_per_pass(self, most: int) -> int:
        model, n_tokens, room = self.model, self.layout.n_tokens, _TOKENS_PER_PASS
        if model.device.type == "cuda":
            most = max(most, -(-TOKENS_ON_A_GPU // n_tokens))
            room = tokens_that_fit(model.cfg, n_tokens, model.device)
        if model.device.type not in ("cpu", "cuda") or is_observed(*model.modules()):
            return most
        return min(max(1, room // n_tokens), most)

    def shortcut(self, sites: Sequence[Site]) -> "NativeShortcut | None":
        # A hook after the site would see too few tokens, and one before it may not be repeatable.
        model, cfg = self.model, self.model.cfg
        if (tail := model._tail(self.layout)) is None or not model._is_as_built():
            return None
        starts = {site: start for site in sites if (start := self._start(site, tail))}
        found, size = NativeShortcut(self, tail, starts), cfg.dtype.itemsize
        past = len(found.blocks_with_past) * 2 * cfg.n_heads * cfg.d_head * size
        return found if starts and found.fits(cfg.d_model * size, past, model.device) else None

    def _start(self, site: Site, tail: Tail) -> Start | None:
        block, first_query = len(self.model.blocks), self.layout.first_query
        if site.hook.startswith(("hook_bottleneck", "predictor.")):
            return Start(block, tail.n_tokens)
        if not site.hook.startswith(_IN_STACK):
            return None
        if site.layer is not None:
            block = site.layer + site.hook.endswith("hook_resid_post")
        is_in_tail = (
            site.position is not None  # without one, an ablation takes every token
            and int(self.locate(site).positions.min()) >= first_query > 0
        )
        return Start(block, tail.n_tokens if is_in_tail and block >= tail.first_block else None)


class NativeShortcut(Recording):
    def __init__(self, batch: NativeBatch, tail: Tail, sites: Mapping[Site, Start]) -> None:
        self._model, self._layout, self._tail = batch.model, batch.layout, tail
        shape = len(batch.episodes), batch.layout.first_query + tail.n_tokens
        super().__init__(sites, shape, len(batch.model.blocks))

    def skips_context(self, site: AnySite) -> bool:
        return self.start(site).n_last is not None

    def record(self, batch: Episodes, rows: Rows) -> Answers:
        model, first_query = self._model, self._layout.first_query

        def keep_stream(block: int, module: nn.Module, inputs: Sequence[Residual]) -> None:
            self.keep(block, rows, inputs[0][:, -self.stream_widths[block] :])

        def keep_past(name: str, block: int, module: nn.Module, inputs: Sequence[Tensor]) -> None:
            self.keep((name, block), rows, inputs[0][:, :first_query].transpose(1, 2))

        with ExitStack() as stack:
            for block in self.stream_widths:
                module = [*model.blocks, model.ln_final][block]
                stack.enter_context(module.register_forward_pre_hook(partial(keep_stream, block)))
            for block in self.blocks_with_past:
                for name, at in (("k", "rot_k" if model.cfg.is_rotary else "k"), ("v", "v")):
                    point = model.hook_dict[f"blocks.{block}.attn.hook_{at}"]
                    see = partial(keep_past, name, block)
                    stack.enter_context(point.register_forward_pre_hook(see))
            answers = model.predict(batch)
        self.keep("queries", rows, model.to_tokens(batch)[..., first_query:])
        return answers

    def verify(self, answers: Answers) -> None:
        """A last guard against changes to the model that its modules do not show."""
        for start, site in {start: site for site, start in self.sites.items()}.items():
            resumed = self.resume(site, torch.arange(len(answers)))
            if not agree(resumed, answers, resumed.dtype):
                self.sites = {each: own for each, own in self.sites.items() if own != start}

    def resume(self, site: AnySite, rows: Rows) -> Answers:
        model, (block, n_last), rows = self._model, self.start(site), sent(rows, self._model.device)
        skipped = self._layout.first_query if n_last else 0
        mask = None if self._tail.mask is None else self._tail.mask[skipped:]

        def kept(key: Hashable) -> Tensor:
            return self.kept[key].index_select(0, rows)

        def compute() -> Predictions:
            resid, n_blocks = kept(block)[:, -(n_last or 0) :], len(model.blocks)
            if block:
                resid = model.hook_dict[f"blocks.{block - 1}.hook_resid_post"](resid)
            first = self._layout.first_query - skipped
            unread = model._n_unread(first) if block < n_blocks else 0
            for n in range(block, n_blocks):
                has_past = n_last and ("k", n) in self.kept  # an ablated block has none
                past = (kept(("k", n)), kept(("v", n))) if has_past else None
                resid = model.blocks[n](resid, mask, unread if n == n_blocks - 1 else 0, past)
            return model._answer(model.ln_final(resid)[:, first - unread :], kept("queries"))

        return model._pass(self._layout, skipped, compute)
