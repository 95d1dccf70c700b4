"""A small convolutional VAE, which turns images into vectors without seeing any label."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn

import factorlens as fl

from .shapes_scene import SIZE, Images

VERSION = 1  # part of the cache key: raise it when the network or its training changes
BATCH_SIZE = 32

_LR = 3e-3
# Scale and shape move only a few edges, where a hue fills a third of the image. They are kept
# because the prior weighs little, and so does an error in the mean colour of a patch.
_KL_WEIGHT, _COLOUR_WEIGHT = 0.01, 0.15
_PATCH, _HIDDEN, _GRID = 4, 256, (64, 4, 4)
_IMAGES_FOR_MOMENTS = 8192
_QUIETEST = 0.2  # the smallest scale of a dimension, as a share of the largest
_EMBEDDED_TOGETHER = 64


class Encoder(nn.Module):
    """From images to their standardised posterior means."""

    mean: Float[Tensor, " dim"]
    scale: Float[Tensor, " dim"]

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            # Patches that do not overlap keep the full-size layer cheap enough for a CPU.
            nn.Conv2d(3 * _PATCH**2, 32, 1),
            nn.ReLU(),
            nn.Conv2d(32, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, _GRID[0], 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(math.prod(_GRID), _HIDDEN),
            nn.SiLU(),
        )
        self.to_mean = nn.Linear(_HIDDEN, dim)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    def forward(self, images: Images) -> Float[Tensor, "n dim"]:
        means: Tensor = self.to_mean(self.features(_patches(images)))
        return (means - self.mean) / self.scale

    @torch.no_grad()
    def embed(self, images: Images) -> Float[Tensor, "n dim"]:
        """Every batch is padded to one size, because kernels round differently by size."""
        embeddings = self.mean.new_empty(len(images), len(self.mean))
        batch = images.new_zeros(_EMBEDDED_TOGETHER, SIZE, SIZE, 3)
        with torch.autocast("cpu", enabled=False):
            for start in range(0, len(images), len(batch)):
                part = images[start : start + len(batch)]
                batch[: len(part)] = part
                embeddings[start : start + len(part)] = self(batch)[: len(part)]
        return embeddings


class _ToGrid(nn.Module):
    def forward(self, features: Float[Tensor, "n features"]) -> Float[Tensor, "n 64 4 4"]:
        return features.view(-1, *_GRID).contiguous(memory_format=torch.channels_last)


class _VAE(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.encoder = Encoder(dim)
        self.to_log_std = nn.Linear(_HIDDEN, dim)
        self.decoder = nn.Sequential(
            nn.Linear(dim, _HIDDEN),
            nn.SiLU(),
            nn.Linear(_HIDDEN, math.prod(_GRID)),
            nn.ReLU(),
            _ToGrid(),
            nn.ConvTranspose2d(_GRID[0], 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 3 * _PATCH**2, 1),
        )

    def forward(self, images: Images, noise: Float[Tensor, "n dim"]) -> Float[Tensor, ""]:
        """The loss of an image, on average."""
        pixels = _patches(images)
        features = self.encoder.features(pixels)
        # The posterior starts narrow, or its noise drowns the first steps.
        mean, log_std = self.encoder.to_mean(features), self.to_log_std(features) - 3
        error = self.decoder(mean + log_std.exp() * noise) - pixels
        divergence = (mean.square() + (2 * log_std).exp() - 1).sum() / 2 - log_std.sum()
        loss: Tensor = (_weighted(error).square().sum() + _KL_WEIGHT * divergence) / len(images)
        return loss


@torch.inference_mode(False)
def train_encoder(images: Images, dim: int, steps: int, seed: int) -> dict[str, Tensor]:
    """The weights of an `Encoder`, on the CPU. The images must come in a random order."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator = torch.Generator().manual_seed(seed)
    vae = _initial_vae(dim, generator).to(device)

    def loss_at(step: int) -> Float[Tensor, ""]:
        # One stream serves all the steps, since this run is never resumed.
        rows = (step * BATCH_SIZE + torch.arange(BATCH_SIZE, device="cpu")) % len(images)
        noise = torch.randn(BATCH_SIZE, dim, generator=generator, dtype=torch.float32, device="cpu")
        loss: Tensor = vae(images.index_select(0, rows).to(device), noise.to(device))
        return loss

    settings = fl.TrainingSettings(steps=steps, batch_size=BATCH_SIZE, lr=_LR)
    with _repeatable_convolutions(), torch.autocast(device.type, enabled=False):
        fl.minimize(vae, loss_at, settings, progress="Training the image encoder, once")

    encoder = vae.encoder.cpu()
    std, mean = torch.std_mean(encoder.embed(images[:_IMAGES_FOR_MOMENTS]), dim=0, correction=0)
    # A collapsed dimension holds only noise, which its own tiny spread would make loud.
    encoder.mean, encoder.scale = mean, std.clamp(min=max(_QUIETEST * float(std.max()), 1e-4))
    return {name: value.contiguous().clone() for name, value in encoder.state_dict().items()}


def load_encoder(weights: Mapping[str, Tensor]) -> Encoder:
    """An encoder on the CPU, from weights that may come from a user's file."""
    problem = "These are not the weights of this version's image encoder"
    with torch.device("meta"):
        encoder = Encoder(weights["mean"].numel() if "mean" in weights else 1)
    own = {name: value.detach().to("cpu", torch.float32) for name, value in weights.items()}
    try:
        encoder.load_state_dict(own, assign=True)
    except RuntimeError as error:
        raise ValueError(f"{problem}. {error}") from error
    if not (all(each.isfinite().all() for each in own.values()) and (encoder.scale > 0).all()):
        raise ValueError(f"{problem}: all must be finite, and scale must be above 0.")
    return encoder.requires_grad_(False)


@contextmanager
def _repeatable_convolutions() -> Iterator[None]:
    """`cudnn.flags` would do, but it raises once a user has set `fp32_precision`."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


def _initial_vae(dim: int, generator: torch.Generator) -> _VAE:
    with torch.device("meta"):  # where torch's own initialisation draws no global random numbers
        vae = _VAE(dim)
    weights = {}
    for name, value in vae.state_dict().items():
        weights[name] = torch.zeros(value.shape, dtype=torch.float32, device="cpu")
        if name.endswith("weight"):
            layer = vae.get_submodule(name.removesuffix(".weight"))
            # Four of a transposed convolution's 16 taps reach each output.
            fan_in = 4 * len(value) if isinstance(layer, nn.ConvTranspose2d) else value[0].numel()
            weights[name].normal_(std=fan_in**-0.5, generator=generator)
        if value.ndim == 4:
            weights[name] = weights[name].contiguous(memory_format=torch.channels_last)
    weights["encoder.scale"] += 1
    vae.load_state_dict(weights, assign=True)
    return vae


def _weighted(errors: Float[Tensor, "n 48 16 16"]) -> Float[Tensor, "n 16 16 48"]:
    """Each patch's errors, with their mean in each colour scaled down and their edges intact."""
    identity = torch.eye(3 * _PATCH**2, dtype=errors.dtype, device=errors.device)
    to_means = identity[:3, :3].repeat(_PATCH**2, _PATCH**2) / _PATCH**2
    return errors.permute(0, 2, 3, 1) @ (identity - (1 - _COLOUR_WEIGHT) * to_means)


def _patches(images: Images) -> Float[Tensor, "n 48 16 16"]:
    """Squares of 4 by 4 pixels, from -1 to 1.

    The channels stay last in memory, which convolutions run fastest on.
    """
    side = SIZE // _PATCH
    patches = images.reshape(-1, side, _PATCH, side, 3 * _PATCH).transpose(2, 3).flatten(3)
    return patches.float().div_(127.5).sub_(1).permute(0, 3, 1, 2)
