"""The blocks of someone else's model: what one pass shows of them, and skipping the first few."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import DynamicCache

from factorlens.core.batch import Answers
from factorlens.models.nn.blocks import Past
from factorlens.models.nn.kernels import Heads, override
from factorlens.models.wrapped import foreign

Stream = Float[Tensor, "batch pos ..."]


class IrregularPassError(Exception):
    """The blocks did not each run once, in turn, on a stream of the expected shape."""


class SurveyedBlock(NamedTuple):
    """One block, as a stand-in has to imitate it.

    Attributes:
        exit: Its `hook_resid_post`, if it returns whatever that point does.
        n_extras: How many values follow the stream, if it returns a tuple.
    """

    module: nn.Module
    exit: nn.Module | None
    n_extras: int | None


class Survey(NamedTuple):
    """What one pass showed.

    Attributes:
        stream: The last block's output.
        skippable: For each watched module that ran, how many blocks had ended when it first did.
        by_token: The watched modules whose input had the stream's first two axes.
    """

    blocks: Sequence[SurveyedBlock]
    stream: Stream
    answers: Answers
    skippable: dict[nn.Module, int]
    by_token: Collection[nn.Module]

    def before_point(self, point: nn.Module) -> int:
        """How many blocks can be skipped, if the point has to run."""
        return self.skippable.get(point, 0) + any(point is block.exit for block in self.blocks)

    def before_observer(self, module: nn.Module) -> int:
        """The same for a user's hook, which must not act again on a stream that it has changed."""
        owners = [n for n, block in enumerate(self.blocks) if module in block.module.modules()]
        # One that did not run, such as an expert, might for other episodes.
        return min([self.skippable[module], *owners] if module in self.skippable else owners or [0])


def survey(model: nn.Module, run: Callable[[], Answers], watched: Collection[nn.Module]) -> Survey:
    """It raises `IrregularPassError` for a model whose blocks cannot be skipped."""
    points = foreign.named_points(model)
    prefixes = foreign.block_prefixes(points)
    modules = [model.get_submodule(prefix[:-1]) for prefix in prefixes]
    exits = [points.get(prefix + "hook_resid_post") for prefix in prefixes]
    blocks: list[SurveyedBlock] = []
    streams: list[Stream] = []
    skippable: dict[nn.Module, int] = {}
    axes: dict[nn.Module, torch.Size] = {}
    given: dict[nn.Module | None, list[tuple[Tensor, Tensor]]] = {}

    def note_start(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        skippable.setdefault(module, len(blocks))
        if inputs and isinstance(inputs[0], Tensor):
            axes[module] = inputs[0].shape[:2]

    def mark(point: nn.Module, inputs: object, value: Tensor) -> Tensor:
        """Only a new tensor shows whether the block heeds the point."""
        given.setdefault(point, []).append((value.clone(), value.clone()))
        return given[point][-1][0]

    def note_end(point: nn.Module | None, module: nn.Module, inputs: object, output: Any) -> None:
        stream, marks = stream_of(output), given.get(point, [])
        is_exit = len(marks) == 1 and stream is marks[0][0] and torch.equal(*marks[0])
        n_extras = len(output) - 1 if isinstance(output, tuple) else None
        blocks.append(SurveyedBlock(module, point if is_exit else None, n_extras))
        streams.append(stream)

    with ExitStack() as stack:
        for module in {*watched, *modules}:
            stack.enter_context(module.register_forward_pre_hook(note_start, prepend=True))
        for module, point in zip(modules, exits, strict=True):
            stack.enter_context(module.register_forward_hook(partial(note_end, point)))
            if point is not None:
                stack.enter_context(point.register_forward_hook(mark))
        answers = run()
    if (
        [block.module for block in blocks] != modules
        or [skippable[module] for module in modules] != list(range(len(modules)))
        or len({stream.shape for stream in streams}) != 1
        or len(streams[0]) != len(answers)
    ):
        raise IrregularPassError
    by_token = {module for module, shape in axes.items() if shape == streams[0].shape[:2]}
    return Survey(blocks, streams[-1].detach(), answers.detach(), skippable, by_token)


def stream_of(output: object) -> Stream:
    if isinstance(output, tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise IrregularPassError
    return output


@contextmanager
def skipped(blocks: Sequence[SurveyedBlock], stream: Stream) -> Iterator[None]:
    """For one pass, these first blocks compute nothing, and the last of them gives this stream."""
    waiting = list(blocks)

    def stand_in(block: SurveyedBlock, *arguments: Any, **options: Any) -> Any:
        given = next(each for each in (*arguments, *options.values()) if isinstance(each, Tensor))
        if not waiting or waiting.pop(0) is not block or given.shape[:2] != stream.shape[:2]:
            raise IrregularPassError
        if waiting:  # if anything reads this but the next block, the answers show it
            output = torch.full_like(stream, torch.nan)
        else:
            output = stream if block.exit is None else block.exit(stream)
        return output if block.n_extras is None else (output, *[None] * block.n_extras)

    with ExitStack() as stack:
        for block in blocks:
            override(stack, block.module, forward=partial(stand_in, block))
        yield
    if waiting:
        raise IrregularPassError


class LayerCache(DynamicCache):
    """A Hugging Face cache that stores nothing, so that a pass holds one layer's past at a time.

    `attend_to` gets a layer's number and its new keys and values, and returns all of them.
    """

    def __init__(
        self, attend_to: Callable[[int, Past], Past], n_layers: int = 0, n_past: int = 0
    ) -> None:
        super().__init__()
        self._attend_to = attend_to
        placeholder = torch.zeros(1, 1, n_past, 1)  # the model sizes its mask by it
        for layer in range(n_layers):
            super().update(placeholder, placeholder, layer)

    def update(
        self, key_states: Heads, value_states: Heads, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Past:
        return self._attend_to(layer_idx, (key_states, value_states))
