import pytest
import torch

import factorlens as fl
from factorlens.training import loop
from helpers import noise_like, regression, tiny


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = noise_like(torch.empty(shape))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ loop.orthogonalise(torch.stack([9 * matrix.flip(0), matrix]))[1] @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert ((core.diag() - 1).abs() < 0.35).all()
    assert not loop.orthogonalise(0 * matrix[None]).any()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_updates_are_those_of_torchs_muon_with_all_heads_as_one_matrix():
    by_head = torch.nn.Parameter(noise_like(torch.empty(2, 12, 4)))
    start = by_head.detach().mT.flatten(0, 1).clone()
    flat = torch.nn.Parameter(start.clone())
    ours = loop.Muon({"attn.W_Q": by_head}, momentum=0.9, weight_decay=0.1)
    ours.param_groups[0]["lr"] = 0.1
    theirs = torch.optim.Muon(
        [flat], lr=0.1, momentum=0.9, weight_decay=0.1, ns_steps=4, adjust_lr_fn="match_rms_adamw"
    )
    for step in range(3):
        by_head.grad = noise_like(by_head, seed=step + 1)
        flat.grad = by_head.grad.mT.flatten(0, 1).clone()
        ours.step()
        theirs.step()
    assert (flat - start).abs().mean() > 0.03
    torch.testing.assert_close(by_head.mT.flatten(0, 1), flat, atol=0.005, rtol=0)  # theirs is bf16


def test_an_interrupted_run_resumes_exactly(tmp_path):
    def interrupt(progress):
        if progress.step == 5:
            raise KeyboardInterrupt

    def train(**options):
        model, task = tiny("explicit_transformer"), regression()
        return fl.train(
            model, task, steps=8, optimizer="muon", device="cpu", progress=False, **options
        )

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, checkpoint_every=2, callbacks=[interrupt])
    assert train(out=tmp_path).model.fingerprint() == train().model.fingerprint()
