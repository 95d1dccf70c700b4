"""Fu et al.'s thesis, by intervention in training: python scripts/clamp_factors.py [SEED ...]

It supplies or erases the item factors after the first block, at every step, and prints the step at
which in-context learning sets in. Each control does the same with another episode's factors.
"""

import sys
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F

import factorlens as fl

POINT = "blocks.0.hook_resid_post"
N_VALUES, D_MODEL, MOST_STEPS, EVERY = 3, 32, 2500, 25
HALFWAY = 2 / 3  # from chance to a perfect accuracy
TASK = fl.make_task("hidden_factor", factor_sizes=(N_VALUES,) * 2, n_context=10, items="tangled")
TEST = TASK.sample(256, n_query=1, split="test", seed=0)  # held-out items, random mappings
CODES = 0.5 * torch.randn(2 * N_VALUES, D_MODEL, generator=torch.Generator().manual_seed(0))


def one_hots(episodes, shift):
    """[episode, item, factor, value], centred. With a shift, they are another episode's."""
    values = torch.stack(list(episodes.factors.values()), -1).roll(shift, 0)
    return F.one_hot(values, N_VALUES) - 1 / N_VALUES


def supply(resid, hook, shift):
    """Add a fixed vector for each factor's value to the item's token. Labels are the odd tokens."""
    resid = resid.clone()
    resid[:, ::2] += one_hots(hook.episodes, shift).flatten(2) @ CODES
    return resid


def erase(resid, hook, shift):
    """LEACE, fitted anew to each batch, since the model would route around a fixed eraser."""
    items = resid[:, ::2].flatten(0, 1)
    labels = one_hots(hook.episodes, shift)[..., 1:].flatten(2).flatten(0, 1).double()
    centred = items - items.mean(0)
    fitted = centred.detach().double()
    covariance = fitted.T @ (labels - labels.mean(0))
    reader = torch.linalg.solve(fitted.T @ fitted + 1e-6 * torch.eye(D_MODEL), covariance)
    writer = torch.linalg.solve(covariance.T @ reader, covariance.T)
    resid = resid.clone()
    resid[:, ::2] -= (centred @ (reader @ writer).float()).unflatten(0, (len(resid), -1))
    return resid


CONDITIONS = {
    "no hook": [],
    "supplied": [(POINT, partial(supply, shift=0))],
    "erased": [(POINT, partial(erase, shift=0))],
    "supplied, another episode's": [(POINT, partial(supply, shift=1))],
    "erased, another episode's": [(POINT, partial(erase, shift=1))],
}


class HasLearnedError(Exception):
    """Ends a run. The learning rate is constant, so that changes none of its earlier steps."""


def accuracies(hooks, seed):
    """By step, until the first that is halfway."""
    found = {}

    @torch.no_grad()
    def measure(progress):
        if progress.step % EVERY == 0:
            right = progress.model.predict(TEST).argmax(-1) == TEST.y_query
            found[progress.step] = right.float().mean().item()
            if found[progress.step] >= HALFWAY:
                raise HasLearnedError

    model = fl.make_model("gpt2", TASK, seed=seed, n_layers=3, d_model=D_MODEL, d_mlp=64)
    options = {"steps": MOST_STEPS, "lr": 1e-2, "device": "cpu", "precision": "fp32"}
    with suppress(HasLearnedError):
        fl.train(
            model, TASK, seed=seed, hooks=hooks, callbacks=[measure], progress=False, **options
        )
    return found


if __name__ == "__main__":
    for name, hooks in CONDITIONS.items():
        for seed in map(int, sys.argv[1:] or range(3)):
            step, accuracy = accuracies(hooks, seed).popitem()
            onset = f"step {step}" if accuracy >= HALFWAY else f"none in {step} steps"
            print(f"{name}, seed {seed}: {onset}, accuracy {accuracy:.2f}", flush=True)
