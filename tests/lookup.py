"""A two-layer model that looks labels up. `python tests/lookup.py` trains it again."""

from pathlib import Path

import safetensors.torch

import factorlens as fl

WEIGHTS = Path(__file__).parent / "fixtures" / "lookup.safetensors"


class Lookup(fl.Task):
    """Each of eight symbols has a label, and the examples show each once, in any order."""

    latents = {"table": fl.Categorical(6, shape=8)}  # noqa: RUF012
    x, y, n_context = fl.Categorical(8), fl.Categorical(6), 8

    def sample_latents(self, batch, draw):
        return {"table": draw.integers(6, batch, 8)}

    def sample_inputs(self, shape, latents, draw):
        rounds = draw.uniform(shape[0], shape[1] // 8 + 1, 8).argsort(-1)
        return rounds.flatten(1)[:, : shape[1]]

    def g(self, x, latents):
        return latents["table"].gather(1, x)


def untrained():
    return fl.make_model("gpt2", Lookup(), n_layers=2, d_model=64, n_heads=4, attn_only=True)


def trained():
    (model := untrained()).load_state_dict(safetensors.torch.load_file(WEIGHTS))
    return model.eval()


if __name__ == "__main__":
    model = untrained()
    fl.train(
        model, model.task, steps=500, optimizer="muon", lr=0.02, batch_size=64, precision="fp32"
    )
    safetensors.torch.save_file({n: w.half() for n, w in model.state_dict().items()}, WEIGHTS)
