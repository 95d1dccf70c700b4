import pytest
import torch
from gpu.variants import VARIANTS

import factorlens as fl
from helpers import scrambled


def outputs_and_gradients(name, device, bf16=False):
    model = scrambled(VARIANTS[name]()).to(device)
    episodes = model.task.sample(32, n_query=2, seed=0).to(device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        predictions, auxiliary_loss = model._training_pass(episodes)
    (model.task.loss(predictions.float(), episodes) + auxiliary_loss).backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return predictions.detach().float().cpu(), torch.cat(gradients).cpu()


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_and_gradients_are_those_of_the_cpu(gpu, name, bf16):
    exact = 5e-3 if name == "lstm" else 2e-4  # cuDNN may use TF32
    pairs = outputs_and_gradients(name, gpu.device, bf16), outputs_and_gradients(name, "cpu")
    for there, here in zip(*pairs, strict=True):
        assert (there - here).norm() < (0.15 if bf16 else exact) * here.norm()


@pytest.mark.parametrize("name", VARIANTS)
def test_a_model_on_the_device_takes_episodes_from_the_cpu_and_is_saved(gpu, name, tmp_path):
    model = scrambled(VARIANTS[name]())
    episodes = model.task.sample(4, n_query=2, seed=0)
    here, fingerprint = model.run_with_cache(episodes)[1], model.fingerprint()
    there = model.to(gpu.device).run_with_cache(episodes)[1]
    for hook in here:
        torch.testing.assert_close(there[hook].cpu(), here[hook], atol=1e-3, rtol=1e-3)
    model.save(tmp_path)
    assert fl.load(tmp_path).fingerprint() == fingerprint
