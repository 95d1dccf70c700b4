import pytest
import torch

import factorlens as fl
from factorlens.models.nn import kernels
from helpers import noise_like, regression, scrambled, tiny


@pytest.fixture
def convolve(monkeypatch):
    """Call it to take the path of an AMD CPU at any size. It returns the convolutions made."""
    calls, conv2d = [], kernels.F.conv2d

    def start():
        monkeypatch.setattr(kernels, "is_amd_with_avx512", lambda: True)
        monkeypatch.setattr(kernels, "_FEWEST_PRODUCTS", 0)
        monkeypatch.setattr(kernels.F, "conv2d", lambda *args: calls.append(1) or conv2d(*args))
        return calls

    return start


@pytest.mark.parametrize("shape", [(3, 5, 7), (1, 1, 7), (1, 4, 1), (0, 5, 7)])
def test_a_convolution_gives_the_product_and_its_gradients(shape, convolve):
    shapes = shape, (shape[-1], 4), (4,)
    x, weight, bias = given = [noise_like(torch.empty(each)).requires_grad_() for each in shapes]
    calls = convolve()
    found, expected = (
        (output, torch.autograd.grad(output, given, noise_like(output)))
        for output in (kernels.linear(*given), x @ weight + bias)
    )
    torch.testing.assert_close(found, expected)
    assert calls


def test_training_by_convolution_takes_the_same_steps(convolve):
    def losses():
        model = scrambled(tiny("gpt2", regression(), d_mlp=256))
        run = fl.train(model, model.task, steps=5, device="cpu", precision="fp32", progress=False)
        return run.history["loss"].tolist()

    expected, calls = losses(), convolve()
    assert losses() == pytest.approx(expected, rel=1e-4)
    assert calls
