"""The real GPT-2 through a TransformerBridge.

One test holds them all, so that pytest-xdist loads the model in only one worker.
"""

import pytest
import torch

import factorlens as fl

NAME = "openai-community/gpt2"
SITE = "blocks.8.hook_resid_post"


@pytest.fixture
def gpt2():
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(NAME, file)
    except OSError as error:
        pytest.skip(f"{NAME} is not cached, and the Hugging Face hub cannot be reached: {error}")
    return bridges.TransformerBridge.boot_transformers(NAME, device="cpu")


@pytest.mark.long
@pytest.mark.slow
def test_gpt2_infers_keeps_and_uses_the_relation(gpt2):
    task = fl.make_task("word_relation")
    model = fl.wrap(gpt2, task, template=" {x}: {y}\n")
    assert all(len(gpt2.tokenizer.tokenize(" " + label)) == 1 for label in task.labels)

    accuracy = fl.evaluate(model, task, n_episodes=256, context_lengths=[])
    assert accuracy.score >= 0.75

    inflections = task.replace(relations=["past", "ing"])
    options = {"zero_shot": True, "n_sources": 16, "n_episodes": 128, "controls": False}
    vector = fl.patch(model, inflections, sites=SITE, **options)
    assert vector.score >= 0.6 > 0.1 > vector.controls["no_intervention"]

    options = {"sites": SITE, "n_context": 2, "n_episodes": 64}
    intact = fl.probe(model, task, "relation", **options)
    ablated = fl.probe(model, task, "relation", ablate_attention=True, **options)
    assert intact.score > 0.8 > 0.6 > ablated.score
    assert "untrained" not in intact.controls
    # One seed holds out only some 30 verbs.
    alone = {"sites": "blocks.0.hook_resid_post", "n_context": 0, "n_episodes": 256}
    items = [fl.in_weights_score(model, task, seed=seed, **alone) for seed in range(3)]
    assert sum(each.score - each.controls["constant"] for each in items) / 3 > 0.1

    options |= {"n_episodes": 128, "steps": 60, "batch_size": 8, "controls": False}
    assert fl.das(model, task, "relation", **options).score > 0.35

    verbs = [
        ("be", "was", "being"),
        ("photosynthesize", "glowed", "shining"),
        *(task.labels[n : n + 3] for n in (0, 3)),
    ]
    uneven = task.replace(verbs=verbs, n_context=2)
    model, episodes = fl.wrap(gpt2, uneven, template=" {x}: {y}\n"), uneven.sample(8, seed=0)
    assert len(model.locate(fl.Site(SITE), episodes).positions.unique()) > 1
    with torch.no_grad():
        singly = torch.cat([model(episodes[row]) for row in range(8)])
        torch.testing.assert_close(model(episodes), singly, atol=1e-3, rtol=0)
