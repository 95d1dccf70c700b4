"""The training loop for any module, such as the encoder that a task fits to its images."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from factorlens.core.definition import TrainingSettings
from factorlens.training.loop import Loop


@torch.inference_mode(False)
def minimize(
    module: nn.Module,
    loss_at: Callable[[int], Float[Tensor, ""]],
    settings: TrainingSettings,
    *,
    progress: bool | str = True,
) -> list[float]:
    """Train any module in place with the loop that `train` uses, and return each step's loss.

    Args:
        module: Its parameters that require a gradient are updated.
        loss_at: The loss of an update, from its number. Draw the batch from that number too.
        settings: The optimiser's settings.
        progress: Show a progress bar. A text is its label.
    """
    loop = Loop(module, loss_at, settings)
    label = progress if isinstance(progress, str) else "Training"
    for _ in tqdm(loop.updates(), desc=label, total=settings.steps, disable=not progress):
        pass
    return loop.losses
