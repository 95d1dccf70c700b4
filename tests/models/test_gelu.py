import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func

import factorlens as fl
from factorlens.models.nn.kernels import consuming_gelu_new, gelu_new
from helpers import noise_like, regression, scrambled, tiny

X = torch.cat([torch.linspace(-12, 12, 2**18 - 4), torch.tensor([-1e8, -1e4, 1e4, 1e8])])
X = X.reshape(-1, 64)


def torchs(x):
    return F.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: f(x),
        lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),))[1],
        lambda f, x: func.vmap(f)(x.expand(2, -1, -1)),
        lambda f, x: func.grad(lambda x: func.grad(lambda x: f(x).sum())(x).sum())(x),
    ],
    ids=["value", "forward mode", "vmap", "second derivative"],
)
def test_it_is_torchs_function_however_it_is_used(use):
    torch.testing.assert_close(
        use(gelu_new, X).double(), use(torchs, X.double()), atol=1e-5, rtol=1e-6
    )


def test_the_consuming_form_has_the_same_value_and_gradient():
    def both(function, x):
        output = function(x.requires_grad_().clone())
        return output.double(), torch.autograd.grad(output, x, noise_like(X).to(x))[0].double()

    found, exact = both(consuming_gelu_new, X.clone()), both(torchs, X.double())
    torch.testing.assert_close(found, exact, atol=2e-5, rtol=1e-6)


def test_in_bfloat16_it_is_the_exact_function_rounded():
    x = X.bfloat16().requires_grad_()
    output, exact = consuming_gelu_new(x.clone()), torchs(x.double())
    found = output, torch.autograd.grad(output, x, torch.ones_like(x))[0]
    expected = exact.bfloat16(), torch.autograd.grad(exact.sum(), x)[0]
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=2**-7)


def test_training_in_place_equals_training_with_torchs_kernel():
    model = scrambled(tiny("gpt2", regression(), d_mlp=256))
    twin = copy.deepcopy(model)
    twin.add_hook("hook_embed", lambda value, hook: None)
    losses = [
        fl.train(each, each.task, steps=5, device="cpu", progress=False).history["loss"].tolist()
        for each in (model, twin)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert not model.blocks[0].mlp.in_training_pass
