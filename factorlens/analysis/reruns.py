"""Running the same episodes many times, under a hook at one site or another."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from factorlens.analysis.answers import Answers
from factorlens.analysis.passes import (
    BATCH_SIZE,
    Hook,
    Reader,
    check_answers,
    hooked,
    in_batches,
)
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import Model
from factorlens.core.site import Site
from factorlens.core.task import Task

Rows = Int[Tensor, " batch"]


class Reruns:
    """One pass now, after which a model with a shortcut starts again at the site.

    It holds while the model's weights, hooks and ablation stay as they are.

    Attributes:
        unchanged: The answers with no intervention.
        vectors: With `read`, each site's vectors.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        episodes: Episodes,
        sites: Sequence[Site],
        *,
        read: bool = False,
    ) -> None:
        self.model, self._task, self._episodes = model, task, episodes
        self._per_pass = model.prepare(episodes).episodes_per_pass(BATCH_SIZE)
        self._shortcut = shortcut = model.prepare(episodes).shortcut(sites)
        reader, parts = Reader(model, len(episodes), sites if read else ()), []
        for rows, batch in in_batches(episodes, self._per_pass):
            with reader.reading(rows):
                answers = model.predict(batch) if shortcut is None else shortcut.record(batch, rows)
            parts.append(answers.cpu().float())
        self.vectors = reader.vectors
        self.unchanged = check_answers(task, torch.cat(parts))
        if shortcut is not None:
            shortcut.verify(self.unchanged[:2])

    def run(self, site: Site, rows: Rows, hook_for: Callable[[slice], Hook]) -> Answers:
        """Some rows' answers, with gradients. `hook_for` gets a pass's part of `rows`.

        The hook must be at this site, and find its tokens with `read` and `write`.
        """
        shortcut = self._shortcut if self._shortcut and site in self._shortcut.sites else None
        size = BATCH_SIZE if shortcut and shortcut.skips_context(site) else self._per_pass
        parts = []
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            with hooked(self.model, [hook_for(part)]):
                if shortcut:
                    parts.append(shortcut.resume(site, rows[part]))
                else:
                    parts.append(self.model.predict(self._episodes[rows[part]]))
        return torch.cat(parts).cpu().float()

    def under(self, site: Site, hook_for: Callable[[slice], Hook]) -> Answers:
        """Every episode's answers."""
        return check_answers(
            self._task, self.run(site, torch.arange(len(self._episodes)), hook_for)
        )
