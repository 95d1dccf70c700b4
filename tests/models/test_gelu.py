from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func

from factorlens.models.gelu import gelu_new

X = torch.cat([torch.linspace(-12, 12, 2**16), torch.tensor([-1e8, -1e4, 1e4, 1e8])])


def gradient(f, x, **options):
    return torch.autograd.grad(f(x).sum(), x, **options)[0]


def batched_gradient(f, x):
    weights = torch.stack([torch.ones_like(x), 2 * torch.ones_like(x)])
    return torch.autograd.grad(f(x), x, weights, is_grads_batched=True)[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: f(x),
        gradient,
        batched_gradient,
        lambda f, x: gradient(partial(gradient, f, create_graph=True), x),
        lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
        lambda f, x: func.vmap(func.grad(lambda row: f(row).sum()))(x.expand(2, -1)),
    ],
    ids=["value", "gradient", "batched gradient", "second derivative", "forward mode", "vmap"],
)
def test_it_is_torchs_function_however_it_is_differentiated(use):
    exact = use(partial(F.gelu, approximate="tanh"), X.double().requires_grad_())
    found = use(gelu_new, X.clone().requires_grad_())
    torch.testing.assert_close(found.double(), exact, atol=1e-5, rtol=1e-6)
