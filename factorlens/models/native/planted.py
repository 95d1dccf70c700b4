"""Ground truth for the analyses: a hand-set learner that keeps each weight in a known way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Generator, Tensor, nn

from factorlens.core.batch import NO_ITEM
from factorlens.core.checks import check_count, check_name
from factorlens.core.definition import Predictions
from factorlens.core.site import Site
from factorlens.core.task import Task
from factorlens.core.variables import Continuous
from factorlens.models.native.model import HookedModel, RolesAndItems
from factorlens.models.native.tokens import N_FLAGS, Layout, Tokens
from factorlens.models.nn.blocks import random_weight
from factorlens.models.nn.config import AttentionFreeConfig, Sizes
from factorlens.models.nn.lens import HookPoint, through

ROLES = ("used", "entangled", "unused", "dormant", "bypassed", "absent")
_ALL_ROLES = ("used", "entangled", "entangled", "unused", "dormant", "absent")
_N_DISTRACTORS = 256  # so many that a random encoder keeps little of the weights
_RIDGE = 0.01


@dataclass(kw_only=True)
class PlantedConfig(AttentionFreeConfig):
    """`d_model` is the bottleneck's width, and the seed fixes its rotation.

    Attributes:
        roles: For each component of `w`, how the model treats it. See `docs/calibration.md`.
        distractor_std: The spread of the unrelated features, where a weight's is 1.
    """

    roles: Sequence[str] = _ALL_ROLES
    distractor_std: float = 1.0
    n_layers: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.roles = (self.roles,) if isinstance(self.roles, str) else tuple(self.roles)
        for role in self.roles:
            check_name("role", role, ROLES)
        if self.roles.count("entangled") == 1:
            raise ValueError("One component cannot be entangled alone. Give another that role.")
        check_count("d_model", self.d_model, at_least=2 * len(self.roles))


class PlantedModel(HookedModel):
    """Solves the regression, writes the weights into a rotated bottleneck, and reads some back."""

    kind = "planted"
    _config_class = PlantedConfig
    _sizes: ClassVar[Sizes] = {"small": {"d_model": 16}}
    cfg: PlantedConfig

    def __init__(self, cfg: PlantedConfig, task: Task, *, by_hand: bool = True) -> None:
        weights = Continuous(len(cfg.roles))
        if (dict(task.latents), task.x, task.y) != ({"w": weights}, weights, Continuous(1)):
            raise ValueError(
                f"A planted model with {weights.size} roles needs make_task('linear_regression', "
                f"dim={weights.size}), got {task}. Change the task, or pass roles=."
            )
        self._by_hand = by_hand
        super().__init__(cfg, task)

    def directions(self, latent: str) -> Float[Tensor, "d_model 1"]:
        """The unit vector along which a component such as `"w[0]"` is kept."""
        names = [f"w[{index}]" for index in range(len(self.cfg.roles))]
        check_name("component", latent, names)
        written = self.W_encode[names.index(latent)].detach()
        if not written.any():
            raise ValueError(f"{latent} is absent, so it has no direction.")
        unit: Tensor = written[:, None] / written.norm()
        return unit

    def default_sites(self) -> list[Site]:
        return [Site("hook_bottleneck")]

    def _random_twin(self, cfg: PlantedConfig) -> Self:
        return type(self)(cfg, self.task, by_hand=False)

    def _add_parts(self, generator: Generator) -> None:
        dim, d_model = len(self.cfg.roles), self.cfg.d_model
        n_features = dim + _N_DISTRACTORS
        self._drop_hook_points()
        self.hook_bottleneck = HookPoint()  # [batch, 1, d_model]
        self.W_distract = random_weight(generator, dim, _N_DISTRACTORS, std=1.0)
        self.W_encode = random_weight(generator, n_features, d_model, std=n_features**-0.5)
        self.W_decode = random_weight(generator, d_model, dim, std=d_model**-0.5)
        bypassed = [self._by_hand and role == "bypassed" for role in self.cfg.roles]
        self.w_bypass = nn.Parameter(torch.tensor(bypassed).float())
        if self._by_hand:
            encode, decode = _plant(self.cfg.roles, d_model)
            encode[dim:] *= self.cfg.distractor_std
            rotation = torch.linalg.qr(torch.randn(d_model, d_model, generator=generator)).Q
            self.W_encode = nn.Parameter(encode @ rotation)
            self.W_decode = nn.Parameter(rotation.T @ decode)

    def _drop_hook_points(self) -> None:
        """It runs none of the usual parts. Their weights stay, since saved models hold them."""
        for module in list(self.modules()):
            for name, child in list(module.named_children()):
                if isinstance(child, HookPoint):
                    setattr(module, name, nn.Identity())

    def _compute(self, tokens: Tokens, layout: Layout) -> Predictions:
        dim = len(self.cfg.roles)
        context, queries = tokens[:, N_FLAGS:].mT.split([layout.n_context, layout.n_query], dim=1)
        x, y = (context * (self.ablation is None)).split([dim, 1], dim=-1)
        ridge = _RIDGE * torch.eye(dim, device=x.device, dtype=x.dtype)
        estimate = torch.linalg.solve_ex(x.mT @ x + ridge, (x.mT @ y).to(x)).result.mT
        # They depend on the inputs alone, so they differ between episodes and tell nothing of w.
        distractors = 2**0.5 * torch.sin(x.sum(1, keepdim=True) @ self.W_distract)
        features = torch.cat([estimate, distractors], dim=-1)
        bottleneck = through(self.hook_bottleneck, features @ self.W_encode)
        weights = bottleneck @ self.W_decode + self.w_bypass * estimate
        answers: Predictions = queries[..., :dim] @ weights.mT
        return answers

    def _position_axis(self, hook: str, layout: Layout) -> RolesAndItems:
        return {"readout": [0]}, [NO_ITEM]


def _plant(
    roles: Sequence[str], d_model: int
) -> tuple[Float[Tensor, "n_features d_model"], Float[Tensor, "d_model dim"]]:
    """Before the rotation. Every axis has unit variance, apart from the dormant ones."""
    encode = torch.zeros(len(roles) + _N_DISTRACTORS, d_model)
    decode = torch.zeros(d_model, len(roles))
    axes, shared = iter(range(d_model)), None
    for index, role in enumerate(roles):
        if role == "entangled":  # only their sum is kept, and each is answered with their mean
            shared = next(axes) if shared is None else shared
            encode[index, shared] = decode[shared, index] = roles.count(role) ** -0.5
        elif role != "absent":
            encode[index, axis := next(axes)] = 1
            if role == "used":
                decode[axis, index] = 1
            elif role != "unused":  # wire in an axis that nothing writes
                # A swap moves half of a copy there at best, so a gain of 2 makes it look perfect.
                decode[next(axes), index] = 1 if role == "dormant" else 2
    for distractor, axis in enumerate(axes):
        encode[len(roles) + distractor % _N_DISTRACTORS, axis] = 1
    return encode, decode
