"""Small tasks and models, and hand-set models whose right answers are known."""

import subprocess
import sys
from pathlib import Path

import torch

import factorlens as fl
from factorlens.analysis.das.fitting import Pairs
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.scorers import Scorer

ROOT = Path(__file__).parent.parent
KINDS = ["implicit", "explicit_mlp", "explicit_transformer", "gpt2"]
EXPLICIT_KINDS = ["explicit_mlp", "explicit_transformer"]
SET_KINDS = ["implicit", *EXPLICIT_KINDS]
GOLDEN_MEAN = [[[0, 0.5], [0, 0]], [[0.5, 0], [1, 0]]]  # a process with no two zeros in a row


def regression(**options):
    return fl.make_task("linear_regression", **{"dim": 2, "n_context": 6, **options})


def classification(**options):
    defaults = {"factor_sizes": (3, 4, 3), "items": "code", "n_context": 5}
    return fl.make_task("hidden_factor", **{**defaults, **options})


def tiny(kind, task=None, **overrides):
    sizes = {"n_layers": 2, "d_model": 16} | ({} if kind == "lstm" else {"n_heads": 2})
    return fl.make_model(kind, task or regression(), **{**sizes, **overrides})


def scrambled(model):
    """New models have zero biases and unit gains, which would hide a mix-up of either."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def noise_like(tensor, seed=0):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))


def pairs_by_site(model, drawn, sites):
    """What DAS fits on, for a borrowed model."""
    contrast = Contrast(model, Scorer(model.task, Metric.of("das", model.task.y)), drawn, sites)
    return {site: Pairs.at(site, contrast) for site in sites}


def same_episodes(first, second):
    fields = [(first.x, second.x), (first.y, second.y)]
    for group in ("latents", "factors"):
        ours, theirs = getattr(first, group), getattr(second, group)
        fields += [(ours[name], theirs[name]) for name in ours]
    return all(torch.equal(*pair) for pair in fields)


def write_treebank(folder):
    """Made-up reviews in the treebank's format. Each has a word that gives its rating away."""
    words = ["awful", "dull", "plain", "nice", "superb"]
    for number, (name, count) in enumerate([("train", 60), ("dev", 20), ("test", 20)]):
        trees = [
            f"({n % 5} ({n % 5} {words[n % 5]}) (2 (2 w{n % 20}) (2 w{(n + number + 1) % 20})))"
            for n in range(count)
        ]
        (folder / f"{name}.txt").write_text("\n".join(trees) + "\n")
    return folder


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


class Shift(fl.Task):
    """An unregistered task with nothing optional: y = 2x + a + b."""

    latents = {"a": fl.Continuous(), "b": fl.Continuous()}  # noqa: RUF012
    x = fl.Continuous(1)
    y = fl.Continuous(1)
    n_context = 4

    def sample_latents(self, batch, draw):
        return {"a": draw.normal(batch), "b": draw.normal(batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.normal(*shape, 1)

    def g(self, x, latents):
        return 2 * x + (latents["a"] + latents["b"])[:, None, None]


class Planted(fl.HookedModel):
    """Copies the true latents into a rotated bottleneck, beside noise, and applies the true g.

    Args:
        stored: The latents that it keeps. With `used`, only those reach the output, and the
            others count as zero.
    """

    kind = "planted"
    D = 12

    def __init__(self, task, stored, used=None):
        self.stored, self.used = stored, stored if used is None else used
        super().__init__(tiny("implicit", task).cfg, task)

    def _add_parts(self, generator):
        self.hook_bottleneck = type(self.hook_embed)()
        self.rotation = torch.linalg.qr(torch.randn(self.D, self.D, generator=generator)).Q

    def columns(self, name):
        widths = [self.task.latents[each].width for each in self.stored]
        start = sum(widths[: self.stored.index(name)])
        return slice(start, start + self.task.latents[name].width)

    def directions(self, name):
        return self.rotation[:, self.columns(name)]

    def forward(self, input):
        self._running_layout = self._tokenizer.layout(input)
        known = [self.task.latents[name].encode(input.latents[name]) for name in self.stored]
        known = torch.cat(known, dim=-1)
        nuisance = self.task.x.encode(input.x_context)[:, :1].sum(-1)
        nuisance = torch.sin(nuisance * 7 * torch.arange(1, self.D - known.shape[1] + 1))
        hidden = torch.cat([known, nuisance], dim=-1) @ self.rotation.T
        read = self.hook_bottleneck(hidden[:, None])[:, 0] @ self.rotation
        return self.answer(input, {name: read[:, self.columns(name)] for name in self.used})

    def answer(self, episodes, read):
        latents = {name: torch.zeros_like(value) for name, value in episodes.latents.items()}
        latents |= {name: value.reshape(latents[name].shape) for name, value in read.items()}
        return self.task.g(episodes.x_query, latents)

    def _position_axis(self, hook, layout):
        return {"readout": [0]}, [-1]

    def default_sites(self):
        return [fl.Site("hook_bottleneck")]

    def untrained(self, seed):
        return tiny("explicit_mlp", self.task, seed=seed, d_model=self.D)


class Rotate(fl.Task):
    """Classification: y = (x + k) mod 3 if x < 3, and otherwise j, which is a second latent."""

    latents = {"k": fl.Categorical(3), "j": fl.Categorical(3)}  # noqa: RUF012
    x = fl.Categorical(4)
    y = fl.Categorical(3)
    n_context = 4

    def sample_latents(self, batch, draw):
        return {"k": draw.integers(3, batch), "j": draw.integers(3, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(4, *shape)

    def g(self, x, latents):
        return torch.where(x < 3, (x + latents["k"][:, None]) % 3, latents["j"][:, None])


class PlantedRotate(Planted):
    def __init__(self):
        super().__init__(Rotate(), ["k", "j"])

    def answer(self, episodes, read):
        x = episodes.x_query[..., None]
        rotated = read["k"][:, None].take_along_dim((torch.arange(3) - x) % 3, dim=-1)
        return 4 * torch.where(x < 3, rotated, read["j"][:, None])
