"""Apple's MPS has no float64. The simulated GPU stands in for it."""

import pytest
import torch
from gpu.simulated_gpu import DEVICE, SimulatedGPU

import factorlens as fl
from factorlens.analysis.engine import hooks
from helpers import regression, scrambled, tiny


class WithoutFloat64(SimulatedGPU):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            device = super().__torch_function__(torch.Tensor.device.__get__, types, (result,))
            assert device != DEVICE, f"{function} put float64 on the device"
        return result


@pytest.mark.parametrize(("analysis", "arguments"), [(fl.erase, ["w"]), (fl.steer, ["w[0]", 1.0])])
def test_interventions_keep_float64_off_the_device(analysis, arguments, monkeypatch):
    task, options = regression(), {"sites": "hook_bottleneck", "n_episodes": 64}
    options["controls"] = ["random_subspace"]
    model = scrambled(tiny("explicit_mlp", task, n_layers=1))
    expected = analysis(model, task, *arguments, **options)
    with WithoutFloat64().installed():
        model.to(DEVICE)
        with pytest.raises(AssertionError, match="float64 on the device"):
            analysis(model, task, *arguments, **options)
        monkeypatch.setattr(hooks, "_WITHOUT_FLOAT64", (DEVICE.type,))
        found = analysis(model, task, *arguments, **options)
    assert found.score == pytest.approx(expected.score)
    assert found.controls == pytest.approx(expected.controls)
