import pytest
import torch

import factorlens as fl

every_task = pytest.mark.parametrize("name", fl.list_tasks())


def fields(episodes):
    return {"x": episodes.x, "y": episodes.y, **episodes.latents, **episodes.factors}


@every_task
def test_the_moments_are_those_of_the_cpu(real_device, tasks, name):
    """Devices have different random streams. Episodes are independent, so they give the error."""
    task, n = tasks[name], 4096
    for split in ("train", "test"):
        here, there = (
            fields(task.sample(n, n_context=5, n_query=2, split=split, seed=seed, device=device))
            for seed, device in enumerate(("cpu", real_device))
        )
        for field in here:
            for power in (1, 2):
                ours, theirs = (
                    each[field].cpu().double().reshape(n, -1).pow(power).mean(1)
                    for each in (here, there)
                )
                error = ((ours.var() + theirs.var()) / n).sqrt()
                assert abs(ours.mean() - theirs.mean()) <= 5 * error + 1e-5, (split, field, power)


@every_task
def test_what_a_task_works_out_from_episodes_is_as_on_the_cpu(gpu, tasks, name):
    task = tasks[name]
    episodes = task.sample(8, n_query=2, split="test", seed=0, device=gpu.device)
    assert {each.device.type for each in fields(episodes).values()} == {gpu.device.type}

    def answers(episodes):
        reference = task.reference(episodes)
        others = [task.context_free(episodes), *task.posterior(episodes).values()]
        scores = None if reference is None else task.score(reference, episodes)
        return [each for each in (reference, scores, *others) if each is not None]

    for there, here in zip(answers(episodes), answers(episodes.to("cpu")), strict=True):
        assert there.device.type == gpu.device.type
        torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=1e-3)


@every_task
def test_counterfactuals_are_drawn_on_the_device(gpu, tasks, name):
    task = tasks[name]
    if task.why_no_g or task.why_no_latents:
        pytest.skip("it has no counterfactuals")
    latent = next(iter(task.latents))
    base, source, target = task.counterfactuals(8, latent, seed=0, device=gpu.device)
    assert {base.device.type, source.device.type, target.device.type} == {gpu.device.type}
    assert torch.equal(target.latents[latent], source.latents[latent])
