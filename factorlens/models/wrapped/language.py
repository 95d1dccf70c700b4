"""Running a causal language model on a text task's episodes.

Prompts are padded on the right. A causal model then needs no mask and no position ids, so a
prompt's activations cannot depend on the rest of its batch, whatever the architecture.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from factorlens.core.batch import (
    NO_ITEM,
    UNSETTLED,
    Answers,
    Found,
    GradedBatch,
    Grades,
    Labels,
    Location,
    NoSuchPositionError,
    Rows,
    Splice,
    locate_by,
)
from factorlens.core.episodes import Episodes
from factorlens.core.site import SEPARATOR, AnySite, Site
from factorlens.models.nn.kernels import faster_kernels
from factorlens.models.nn.lens import is_observed
from factorlens.models.passes import TOKENS_ON_A_GPU, tokens_that_fit
from factorlens.models.wrapped import foreign, grading
from factorlens.models.wrapped.batch import Owner, WrappedBatch, at_role
from factorlens.models.wrapped.logits import Logits, LogProbs, can_unembed_later, logits_of
from factorlens.models.wrapped.prefixes import in_alphabetical_order, sharing_prefixes
from factorlens.models.wrapped.prompts import PADDING, Prompter, Prompts, padded
from factorlens.models.wrapped.splicing import PromptSplice

_TOKENS_PER_PASS = 6144  # on a CPU, at most. A recording there has as many.
_PASSES_A_RECORDING, _MOST_PASSES_A_RECORDING = 3, 6  # on a GPU, and on a CPU
_FEWEST_SHORT_TOKENS = 256


class PromptBatch(WrappedBatch):
    """The model has a row for each query. Hooks see an episode's rows end to end, as one."""

    has_fixed_layout = False
    _is_among_labels = False

    def __init__(
        self, owner: Owner, episodes: Episodes, prompter: Prompter, prompts: Prompts
    ) -> None:
        super().__init__(owner, episodes)
        self.prompter, self.prompts, self.lengths = prompter, prompts, prompts.lengths
        self.can_grade, self.first_tokens = prompter.spelling is not None, prompter.label_tokens
        self._n_query, self._width = episodes.n_query, prompts.tokens.shape[1]
        self._rows = prompts.tokens  # what the model gets, once drafts are added or tokens left out
        self._n_left_out = self._draft_lengths = torch.zeros_like(self.lengths)
        self._cache_options: dict[str, Any] = {}
        self._is_on_gpu = self.device.type == "cuda"

    def select(self, rows: Rows, prompts: Prompts | None = None) -> "PromptBatch":
        """Some episodes, perhaps with other prompts than their own."""
        prompts = prompts or self.prompts.select(self._prompts_of(rows))
        part = PromptBatch(self.owner, self.episodes[rows], self.prompter, prompts)
        part._is_among_labels = self._is_among_labels
        return part

    def among_labels(self) -> Self:
        self._is_among_labels = not self.can_grade
        return self

    def _prompts_of(self, rows: Rows) -> Rows:
        return (rows.cpu()[:, None] * self._n_query + torch.arange(self._n_query)).flatten()

    def _show(self, drafts: Int[Tensor, "row draft"], lengths: Int[Tensor, " row"]) -> None:
        """Put a draft after each prompt. The roles stay with the prompts' own tokens."""
        self.n_drafted, self._draft_lengths = drafts.shape[1], lengths
        if (longest := self._width + self.n_drafted) > (self.prompter.n_ctx or longest):
            raise ValueError(
                f"A prompt and its answer have up to {longest} tokens, but the model takes at "
                f"most {self.prompter.n_ctx}. Lower n_context, or shorten the texts."
            )
        rows = F.pad(self._rows, (0, self.n_drafted), value=PADDING)
        self._rows = rows.scatter(1, self.lengths[:, None] + torch.arange(self.n_drafted), drafts)

    def use_cache(self, cache: object, n_last: int | None = None) -> None:
        """For a bridge, and one query an episode.

        With `n_last`, only so many of each prompt's last tokens run. The cache stands for the
        others, padded on the left, which keeps the distances between tokens.
        """
        self._cache_options = {"past_key_values": cache, "use_cache": True}
        if n_last is not None:
            positions = self.lengths[:, None] + torch.arange(-self._width, self.n_drafted)
            running = positions[:, self._width - n_last :]
            self._rows, self._n_left_out = self._rows.gather(1, running), self.lengths - n_last
            self._cache_options["position_ids"] = running.to(self.device)
            self._cache_options["attention_mask"] = (positions >= 0).long().to(self.device)

    def tokens(self) -> Int[Tensor, "batch pos"]:
        return self.prompts.tokens.reshape(len(self.episodes), -1).to(self.device)

    def graded(self, wanted: Labels, rivals: Labels) -> "AnsweredBatch":
        assert self.prompter.spelling is not None
        return AnsweredBatch(self, grading.AnswerKey.of(self.prompter.spelling, wanted, rivals))

    def splice(self, other: Self) -> Splice:
        return PromptSplice(self, other)

    # Where the tokens are

    def _locate(self, site: Site) -> Location:
        found = locate_by(site, "readout", partial(at_role, self._roles), self._at_index)
        if not self._n_left_out.any():
            return found
        positions = found.positions - self._n_left_out[:, None]
        if positions.min() < 0:  # it would count from the end
            raise RuntimeError(f"This pass runs only the prompts' last tokens, and not {site}.")
        return found._replace(positions=positions)

    @cached_property
    def _roles(self) -> dict[str, Found]:
        ends, n_context = self.prompts.ends, self.episodes.n_context
        queries, examples = n_context + torch.arange(self._n_query), torch.arange(n_context)
        roles = {
            "readout": (self.lengths[:, None] - 1, queries),
            "query": (ends[:, -1:], queries),
            "x": (ends[:, :-1:4], examples.repeat(self._n_query)),
            "y": (ends[:, 2::4], examples.repeat(self._n_query)),
        }
        n_start = len(self.prompter.start)
        gaps = [4 * n + gap for n in range(n_context) for gap in self.prompter.gaps_with_tokens]
        if items := [NO_ITEM] * n_start + [gap // 4 for gap in gaps]:
            separators = torch.cat([torch.arange(n_start).expand(len(ends), -1), ends[:, gaps]], 1)
            roles[SEPARATOR] = separators, torch.tensor(items * self._n_query)
        return {role: (self._end_to_end(at), items) for role, (at, items) in roles.items()}

    def _at_index(self, index: int) -> Found:
        if not -(shortest := int(self.lengths.min())) <= index < shortest:
            raise NoSuchPositionError(
                f"Position {index} is out of range: the shortest prompt here has {shortest} tokens."
            )
        if index == -1:
            return self._roles["readout"]
        # Items differ in length, so any other index may be in another item in the next prompt.
        positions = self._end_to_end(index % self.lengths[:, None])
        return positions, torch.full((self._n_query,), NO_ITEM)

    def _end_to_end(self, positions: Int[Tensor, "row k"]) -> Int[Tensor, "batch n_query*k"]:
        starts = (self._width + self.n_drafted) * torch.arange(self._n_query)
        return (torch.unflatten(positions, 0, (-1, self._n_query)) + starts[:, None]).flatten(1)

    # How many episodes go together

    def n_fitting(self, n_passes: int = 1, width: int | None = None) -> int:
        """How many episodes with prompts of this length fit in a modest amount of memory."""
        if self._is_on_gpu:
            room = n_passes * self._room(None)
        elif n_passes == 1:
            room = max(self._room(n_logits=0), _TOKENS_PER_PASS // _MOST_PASSES_A_RECORDING)
        else:
            room = _TOKENS_PER_PASS
        return max(1, room // (self._n_query * (width or self._width)))

    def rows_per_short_pass(self, most: int, n_last: int) -> int:
        return max(most, self._short_room // n_last)

    @property
    def _short_room(self) -> int:
        """The tokens of a pass in which each may be unembedded."""
        is_later = can_unembed_later(self.owner.model)
        return max(_FEWEST_SHORT_TOKENS, self._room(len(self.first_tokens) if is_later else None))

    def _room(self, n_logits: int | None) -> int:
        cfg = getattr(self.owner.model, "cfg", None)
        device = self.device if self._is_on_gpu else torch.device("cpu")
        most = TOKENS_ON_A_GPU if self._is_on_gpu else _TOKENS_PER_PASS
        return min(most, tokens_that_fit(cfg, self._width, device, n_logits=n_logits))

    def episodes_per_pass(self, most: int) -> int:
        """On a GPU, only the number of tokens limits a pass."""
        return min(self.n_fitting(), max(most, len(self.episodes)) if self._is_on_gpu else most)

    def passes(self, most: int) -> Sequence[Rows]:
        return self._groups(len(self.episodes) if self._is_on_gpu else most, 1)

    def recordings(self, most: int) -> Sequence[Rows]:
        return self._groups(most, _PASSES_A_RECORDING)

    def _groups(self, most: int, n_passes: int) -> list[Rows]:
        """Episodes of like length go together, so that few tokens are padding, then like starts."""
        longest = self.lengths.unflatten(0, (-1, self._n_query)).amax(1)
        order = in_alphabetical_order(self.prompts.tokens[:: self._n_query])
        lengths, places = longest[order].sort(descending=True, stable=True)
        order, found = order[places], []
        while len(order):
            size = min(self.n_fitting(n_passes, int(lengths[0])), most)
            found.append(order[:size])
            lengths, order = lengths[size:], order[size:]
        return found

    # A pass

    def _forward(self) -> Float[Tensor, "batch n_query labels"]:
        """The log probability of each label's first token. Free answers add the best other's."""
        logits, tokens = self._logits(), self.first_tokens.to(self.device)

        def of_labels(log_probs: LogProbs) -> Float[Tensor, "read labels"]:
            chosen = log_probs.index_select(1, tokens)
            if not self.can_grade:
                return chosen
            other = log_probs.index_fill(1, tokens, torch.finfo(log_probs.dtype).min).amax(1, True)
            return torch.cat([chosen, other], dim=1)

        if self._is_among_labels:
            found = logits.of_tokens(tokens)
        else:
            found = torch.cat(list(map(of_labels, logits.log_probs())))
        return found.reshape(len(self.episodes), self._n_query, -1)

    def continued(
        self,
        rows: Rows,
        drafts: grading.Drafts,
        prepare: Callable[["PromptBatch"], None] | None = None,
    ) -> Float[Tensor, "row 1+draft 2"]:
        """After some prompts and each of these tokens: the best log probability, and its token."""
        part = PromptBatch.select(self, rows)
        part._show(padded(drafts), torch.tensor(list(map(len, drafts))))
        if prepare is not None:
            prepare(part)

        def best() -> Float[Tensor, "read 2"]:
            return torch.cat([torch.stack(e.max(-1), -1) for e in part._logits().log_probs()])

        return self.owner._run(part, best)[part._reads]

    @property
    def _reads(self) -> grading.Reads:
        counts = 1 + self._draft_lengths
        steps = torch.arange(1 + self.n_drafted).minimum(self._draft_lengths[:, None])
        return (counts.cumsum(0) - counts)[:, None] + steps

    def _logits(self) -> Logits:
        """After each prompt and each drafted token. Padding is not unembedded."""
        model = self.owner.model
        _check_one_rope(model, int(self.lengths.min()), self._width + self.n_drafted)
        options = {"use_cache": False} if foreign.is_bridge(model) else {}

        def run() -> Tensor:
            is_cpu = self.device.type == "cpu"
            can_share = is_cpu and foreign.is_bridge(model) and not self._n_left_out.any()
            with (
                sharing_prefixes(model, self._rows) if can_share else nullcontext(),
                faster_kernels(foreign.all_modules(model) if is_cpu else ()),
            ):
                logits: Tensor = model(self._rows.to(self.device), **options | self._cache_options)
            return logits

        with ExitStack() as stack:
            for point in foreign.hook_points(model) if self._n_query > 1 else ():
                if is_observed(point) and foreign.has_token_axis(point):
                    stack.enter_context(self._shown_by_episode(point))
            return logits_of(model, run, self._at_readout)

    def _at_readout(self, values: Float[Tensor, "row pos d"]) -> Float[Tensor, "read 1 d"]:
        is_read = torch.arange(1 + self.n_drafted) <= self._draft_lengths[:, None]
        rows, steps = is_read.nonzero().T
        positions = (self.lengths - self._n_left_out - 1)[rows] + steps
        return values[rows.to(values.device), positions.to(values.device), None]

    @contextmanager
    def _shown_by_episode(self, point: nn.Module) -> Iterator[None]:
        """Reshape before the point's first hook, and back after its last."""
        pending: list[tuple[Any, Tensor | None]] = []

        def join(module: nn.Module, inputs: Any, value: Any) -> Tensor | None:
            joined = None
            if isinstance(value, Tensor) and value.shape[:2] == self._rows.shape:
                joined = value.unflatten(0, (-1, self._n_query)).flatten(1, 2)
            pending.append((value, joined))
            return joined

        def part(module: nn.Module, inputs: Any, value: Any) -> Any:
            original, joined = pending.pop()
            if joined is None:
                return None
            if value is joined and joined.data_ptr() == original.data_ptr():
                return original  # a bridge takes any other object for an edit
            return value.unflatten(1, (self._n_query, -1)).flatten(0, 1)

        with point.register_forward_hook(join, prepend=True), point.register_forward_hook(part):
            yield


class AnsweredBatch(PromptBatch, GradedBatch):
    """Prompts with the wanted answers after them, so that one pass scores whole answers."""

    def __init__(self, bare: PromptBatch, key: grading.AnswerKey) -> None:
        super().__init__(bare.owner, bare.episodes, bare.prompter, bare.prompts)
        assert bare.prompter.spelling is not None
        self._spelling, self._key = bare.prompter.spelling, key
        self._show(key.drafts, key.draft_lengths)

    def select(self, rows: Rows, prompts: Prompts | None = None) -> "AnsweredBatch":
        key = self._key.select(self._prompts_of(rows))
        return AnsweredBatch(super().select(rows, prompts), key)

    def n_fitting(self, n_passes: int = 1, width: int | None = None) -> int:
        fitting = super().n_fitting(n_passes, width)
        if self._is_on_gpu:  # where the size of a pass allows for every logit
            return fitting
        n_read = int((1 + self._draft_lengths).sum())
        return min(fitting, n_passes * max(1, self._short_room * len(self.episodes) // n_read))

    def _forward(self) -> Answers:
        log_probs, reads = self._logits().log_probs(), self._reads.to(self.device)
        grades = self._key.grades(self._spelling, log_probs, reads)
        return torch.stack(grades, -1).reshape(len(self.episodes), self._n_query, -1)

    def of_like_answers(self, rows: Rows, most: int) -> Sequence[Rows]:
        return grading.of_like_length(self._draft_lengths[rows], most, self._short_room)

    def settled(
        self,
        answers: Answers,
        rows: Rows,
        under: Callable[[Rows], AbstractContextManager[None]],
        shortcut: Any,
        site: AnySite | None,
    ) -> Answers:
        grades, n_query = Grades.of(answers), self._n_query
        episodes, queries = (grades.is_right == UNSETTLED).nonzero().cpu().T
        short = shortcut and shortcut.continuation(site)

        def run(some: Rows, drafts: grading.Drafts) -> grading.Chosen:
            """Hooks see whole episodes, so their other prompts run too, with nothing drafted."""
            own, places = episodes[some].unique(return_inverse=True)
            prompts = (places * n_query + queries[some]).tolist()
            by_prompt = dict(zip(prompts, drafts, strict=True))
            drafts = [by_prompt.get(n, ()) for n in range(len(own) * n_query)]
            with under(own):
                return (short or self.continued)(rows[own], drafts)[prompts, :, 1].long()

        labels = self._key.labels[rows[episodes] * n_query + queries].tolist()
        most, is_right = len(labels) if short else self.n_fitting(), grades.is_right.clone()
        passes = partial(grading.of_like_length, most=most, n_tokens=self._short_room)
        found = grading.grade(self._spelling, labels, run, passes)
        is_right[episodes, queries] = found.to(is_right)
        return torch.stack(grades._replace(is_right=is_right), -1)


def _check_one_rope(model: nn.Module, shortest: int, longest: int) -> None:
    """LongRoPE takes other frequencies for a whole pass once any of its rows is long."""
    config = getattr(getattr(model, "original_model", None), "config", None)
    rope = getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return
    name = "original_max_position_embeddings"
    if shortest <= (switch := rope.get(name) or getattr(config, name, longest)) < longest:
        raise ValueError(
            f"This model changes its rotary frequencies (rope) above {switch} tokens, and these "
            f"prompts and answers have {shortest} to {longest}, so the longer would change the "
            "shorter ones' results. Choose an n_context that keeps them all on one side."
        )
