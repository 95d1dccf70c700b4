import pytest
import torch
from gpu.variants import VARIANTS
from torch.nn.attention import SDPBackend, sdpa_kernel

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
        # A sum is rounded in proportion to its terms. The scrambled construction's scores reach
        # 2e8, and on the CPU they differ from float64's by a millionth of that.
        rounding = 1e-5 * here[hook].nan_to_num(neginf=0).abs().max().item()
        torch.testing.assert_close(there[hook].cpu(), here[hook], atol=1e-3 + rounding, rtol=1e-3)
    model.save(tmp_path)
    assert fl.load(tmp_path).fingerprint() == fingerprint


@pytest.mark.parametrize(
    ("allowed", "used"),
    [
        (["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH"], ["EFFICIENT_ATTENTION", "MATH"]),
        (["MATH"], ["MATH"]),
        (["CUDNN_ATTENTION"], ["CUDNN_ATTENTION"]),
    ],
)
def test_attention_avoids_cudnn_unless_the_user_allows_nothing_else(
    gpu, allowed, used, monkeypatch
):
    if gpu.device.type == "cpu":
        pytest.skip("the CPU has no cuDNN")
    seen = []

    def attend(q, k, v, attn_mask):
        seen.append(enabled_kernels())
        return v[:, :, -q.shape[2] :]

    model = VARIANTS["gpt2"]().to(gpu.device)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    with sdpa_kernel([getattr(SDPBackend, name) for name in allowed]):
        model(model.task.sample(2, seed=0))
        assert enabled_kernels() == allowed
    assert seen == [used]


def enabled_kernels():
    cuda = torch.backends.cuda
    flags = {
        "CUDNN_ATTENTION": cuda.cudnn_sdp_enabled(),
        "EFFICIENT_ATTENTION": cuda.mem_efficient_sdp_enabled(),
        "FLASH_ATTENTION": cuda.flash_sdp_enabled(),
        "MATH": cuda.math_sdp_enabled(),
    }
    return [name for name, is_on in flags.items() if is_on]
