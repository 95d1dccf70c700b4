"""Positive controls. On a real GPU, they also show that the simulated one has CUDA's rules."""

import pytest
import torch

from factorlens.core.episodes import sent

MIX_UPS = {
    "arithmetic": lambda x: x + torch.ones(3),
    "after a view": lambda x: x.exp()[None].T * torch.ones(3),
    "joining": lambda x: torch.cat([x, x.cpu()]),
    "an index on the device": lambda x: torch.ones(3)[x.long()],
    "a generator": lambda x: torch.rand(3, generator=torch.Generator(), device=x.device),
    "numpy": lambda x: x.numpy(),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "a condition": lambda x: bool((x > 0).all()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.ones(3).to(x),
    "a constant": lambda x: torch.tensor([1.0], device=x.device),
    "a mask": lambda x: x[x > 0],
    "a list of rows": lambda x: x[[0, 2]],
    "nonzero": lambda x: x.nonzero(),
    "blocking, from pinned memory": lambda x: torch.ones(3).pin_memory().to(x),
    "a matrix exponential": lambda x: x.diag().matrix_exp(),
}


@pytest.fixture
def x(gpu):
    if gpu.device.type == "cpu":
        pytest.skip("the CPU has no such rules")
    return torch.ones(3, device=gpu.device)


@pytest.mark.parametrize("name", MIX_UPS)
def test_mixing_devices_is_an_error(x, name):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MIX_UPS[name](x)


@pytest.mark.parametrize("name", WAITS)
def test_waiting_is_an_error_only_on_request(gpu, x, name):
    WAITS[name](x)
    with pytest.raises(RuntimeError, match="synchronizing"), gpu.never_waiting():
        WAITS[name](x)


def test_sending_does_not_wait(gpu, x):
    with gpu.never_waiting():
        total = x + sent(torch.arange(3.0).expand(2, 3), x.device)
    assert total.tolist() == [[1, 2, 3]] * 2


def test_a_recurrent_layer_has_no_backward_pass_in_eval_mode(x):
    lstm = torch.nn.LSTM(3, 3).to(x.device)
    lstm(x[None])[0].sum().backward()
    with pytest.raises(RuntimeError, match="training mode"):
        lstm.eval()(x[None])[0].sum().backward()
