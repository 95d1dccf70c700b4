"""Our own models as analyses and users meet them: the model protocol, and saving."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from factorlens.core import storage
from factorlens.core.batch import Batch, Location
from factorlens.core.checks import check_name
from factorlens.core.episodes import Episodes
from factorlens.core.protocol import ABLATION_MODES
from factorlens.core.randomness import usual_defaults
from factorlens.core.registry import describe_task, task_tensors
from factorlens.core.site import Site
from factorlens.core.task import Task, TextTask, listed_texts
from factorlens.core.variables import variable_to_json
from factorlens.models.batch import LayoutRoles, NativeBatch
from factorlens.models.network import Network
from factorlens.models.nn.layers import Mixer
from factorlens.models.shortcut import is_in_stack


class HookedModel(Network):
    """An in-context learner that works with TransformerLens's tools. `make_model` builds one.

    Attributes:
        cfg: Its configuration.
        task: The task that it was made for or last trained on.
        kind: The architecture's name.
        causal: Whether it also predicts each context example from those before it.
    """

    def _check_task(self, task: Task) -> None:
        """It reads the episodes' own numbers, so they must mean what they did in training."""
        if task is (own := self.task) or type(task) is not type(own):
            return
        if isinstance(task, TextTask) and listed_texts(task) != listed_texts(own):
            cause = "numbers its texts"
        elif (fitted := own.fitted_tensors()) and not _are_equal(fitted, task.fitted_tensors()):
            cause = "encodes its items"
        else:
            return
        raise ValueError(
            f"This task {cause} differently from the model's own, so the model would misread its "
            "episodes. Use model.task, or train the model on this task."
        )

    def _can_stop_early(self) -> bool:
        return self._is_as_built()

    def prepare(self, episodes: Episodes) -> Batch:
        """The episodes as this model takes them, with their tokens' roles. It runs nothing."""
        return NativeBatch(self, episodes)

    def default_sites(self) -> list[Site]:
        """The residual stream after each of `blocks`, and the bottleneck if there is one."""
        return [Site(f"blocks.{layer}.hook_resid_post") for layer in range(self.cfg.n_layers)]

    @usual_defaults()
    def locate(self, site: Site, episodes: Episodes | None = None) -> Location:
        """A site's tokens in these episodes or, from inside a hook, in the running pass."""
        if episodes is not None:
            return self.prepare(episodes).locate(site)
        if self._running_layout is None:
            raise RuntimeError("Outside a forward pass, locate needs the episodes.")
        found = LayoutRoles(self, self._running_layout).locate(site)
        skipped = self._skipped_tokens if is_in_stack(site.hook) else 0
        return found._replace(positions=found.positions - skipped)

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

    def _set_ablation(self, mode: str | None) -> None:
        self._ablation = mode
        for part in self.modules():
            if isinstance(part, Mixer):
                part.ablation = mode

    def untrained(self, seed: int) -> Self:
        """The same architecture with fresh weights and no hooks, and ablated if this one is."""
        with usual_defaults():
            fresh = type(self)(replace(self.cfg, seed=seed), self.task).to(self.embed.W_E)
        fresh._set_ablation(self.ablation)
        return fresh

    def fingerprint(self) -> str:
        """A checksum of the weights."""
        return storage.checksum(self.state_dict())

    def _describe(self) -> dict[str, Any]:
        """Everything but the weights, as JSON."""
        return {
            "kind": self.kind,
            "config": self.cfg.to_dict(),
            "x": variable_to_json(self.task.x),
            "y": variable_to_json(self._tokenizer.y),
            "task": describe_task(self.task),
        }

    def save(self, path: storage.PathLike, *, overwrite: bool = False) -> None:
        """Write a folder that `fl.load` opens."""
        tensors = {**self.state_dict(), **task_tensors(self.task)}
        storage.save(path, "model", self._describe(), tensors, overwrite=overwrite)


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(each.cpu(), second[name].cpu()) for name, each in first.items()
    )
