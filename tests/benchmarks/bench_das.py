"""DAS against TransformerLens's `fit_das`, which runs our model too, and against pyvene."""

from functools import partial, reduce

import pyvene
import torch
import torch.nn.functional as F

import factorlens as fl
from factorlens.analysis.das.fitting import fit_swap
from factorlens.analysis.engine.hooks import borrowed
from harness import in_turn, print_ratios, timed
from helpers import pairs_by_site
from peers import hugging_face

RANK, BATCH, LR = 10, 128, 0.01  # the last two are fit_das's defaults
PEER = "TransformerLens fit_das"
# At the second, a step uses the kept keys and values. It scores high only with one query for both.
AGREEMENT = (
    ("alchemy-explicit", "hook_bottleneck", False),
    ("alchemy-implicit", "blocks.1.hook_resid_post", True),
)


def run(setup):
    try:
        from transformer_lens.tools.analysis import interchange
    except ImportError:
        print("\nThis TransformerLens has no fit_das, so DAS is not measured.")
        return
    for name, hook, same_query in AGREEMENT:
        check_agreement(interchange, setup, name, fl.Site(hook), same_query)
    task = fl.make_task("hidden_factor", items="code", n_context=40)
    model = fl.make_model("gpt2", task, size="paper", **setup.size).to(setup.device)
    n_pairs, epochs = setup.pick((256, 20), (128, 1))
    drawn = task.counterfactuals(n_pairs, "factor", split="train", seed=0)
    layers = [fl.Site(site.hook, "query") for site in model.default_sites()]
    steps = epochs * n_pairs // BATCH
    options = {"rank": RANK, "steps": steps, "batch_size": BATCH, "lr": LR, "controls": False}

    def contenders(sites):
        return {
            "factorlens": partial(fit_ours, model, drawn, sites, steps),
            "fl.das, which also scores as many new pairs": partial(
                fl.das, model, task, "factor", sites=sites, n_episodes=n_pairs, **options
            ),
            PEER: lambda: [fit_theirs(interchange, model, drawn, each, epochs) for each in sites],
        }

    title = f"DAS on {n_pairs} pairs for {epochs} epochs, caching included"
    middle = layers[(len(layers) - 1) // 2]
    at_one = contenders([middle])
    at_one["pyvene, on Hugging Face's GPT-2"] = partial(fit_pyvene, model, drawn, middle, epochs)
    print_ratios(f"{title}, at {middle}", in_turn(at_one, setup.pick(3, 1))[0])
    ours = contenders(layers)
    peer = ours.pop(PEER)  # it takes minutes, so it runs once
    seconds = in_turn(ours, setup.pick(3, 1))[0] | {f"{PEER}, once": timed(peer)[0]}
    print_ratios(f"{title}, at all {len(layers)} layers", seconds)


def fit_ours(model, drawn, sites, steps):
    """What `fl.das` does to fit, which is all that `fit_das` does."""
    settings = fl.TrainingSettings(steps=steps, batch_size=BATCH, lr=LR)
    with borrowed(model):
        by_site = pairs_by_site(model, drawn, sites)
        return [fit_swap(pairs, RANK, settings, 0) for pairs in by_site.values()]


def fit_theirs(interchange, model, drawn, site, epochs):
    last = torch.full((len(drawn.base),), -1)
    return interchange.fit_das(
        model,
        site.hook,
        model.to_tokens(drawn.base),
        model.to_tokens(drawn.source),
        joint_labels(model.task, drawn.target),
        partial(joint_logits, model),
        rank=RANK,
        base_positions=last,
        source_positions=last,
        epochs=epochs,
        batch_size=BATCH,
        lr=LR,
    ).basis


def fit_pyvene(model, drawn, site, epochs):
    base, source = (model.to_tokens(each) for each in (drawn.base, drawn.source))
    last, labels = base.shape[2] - 1, joint_labels(model.task, drawn.target).to(model.device)
    twin = hugging_face(model, last + 1, "gelu_pytorch_tanh").requires_grad_(False)
    where = {"layer": site.layer, "component": "block_output", "low_rank_dimension": RANK}
    config = pyvene.IntervenableConfig(
        representations=[where], intervention_types=pyvene.LowRankRotatedSpaceIntervention
    )
    intervenable = pyvene.IntervenableModel(config, twin.body)
    intervenable.set_device(model.device)
    optimizer = torch.optim.Adam(intervenable.get_trainable_parameters(), LR)

    def logits(rows, sources):
        inputs = [{"inputs_embeds": twin.embed(tokens[rows])} for tokens in (base, sources)]
        output = intervenable(inputs[0], inputs[1:], {"sources->base": last})[1]
        return output.logits[:, -1] + twin.b_U

    with torch.no_grad():
        expected = joint_logits(model, base[:4])
        torch.testing.assert_close(logits(slice(4), base), expected, atol=1e-4, rtol=1e-4)
    for _ in range(epochs):
        for rows in torch.arange(len(base)).split(BATCH):
            F.cross_entropy(logits(rows, source), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()


def joint_logits(model, tokens):
    """`fit_das` takes one class an episode, so an answer's components are combined."""
    by_component = model(tokens)[:, -1].unflatten(-1, (-1, model.task.y.n_classes)).unbind(1)
    return reduce(lambda joint, more: (joint[:, :, None] + more[:, None]).flatten(1), by_component)


def joint_labels(task, episodes):
    by_component = episodes.y_query[:, -1].reshape(len(episodes), -1).unbind(1)
    return reduce(lambda joint, more: joint * task.y.n_classes + more, by_component)


def check_agreement(interchange, setup, trained, site, same_query):
    """On a trained model, each fits on its own pairs, and both are scored on the same new ones."""
    model = fl.load(trained).to(setup.device)
    task, latent = model.task, "potion_map"
    n_pairs, epochs = setup.pick((4096, 20), (1024, 6))
    options = {"rank": RANK, "steps": epochs * n_pairs // BATCH, "batch_size": BATCH, "lr": LR}
    ours = fl.das(
        model,
        task,
        latent,
        sites=site,
        same_query=same_query,
        n_episodes=n_pairs,
        controls=False,
        **options,
    )
    drawn = task.counterfactuals(n_pairs, latent, same_query=same_query, split="train", seed=0)
    bases = {
        "factorlens": ours.subspace.basis,
        PEER: fit_theirs(interchange, model, drawn, site, epochs),
    }
    test = task.counterfactuals(setup.pick(8192, 2048), latent, same_query=same_query, seed=1)
    scores = {name: adjusted_iia(interchange, model, site, test, b) for name, b in bases.items()}
    print(f"\nAdjusted IIA for {latent} in {trained} at {site}, fitted on {n_pairs} pairs")
    for name, score in scores.items():
        print(f"  {name:<44}{score:>10.3f}")
    assert min(scores.values()) > 0.5
    assert setup.trial or max(scores.values()) - min(scores.values()) <= 0.02


@torch.no_grad()
def adjusted_iia(interchange, model, site, drawn, basis):
    """With the peer's intervention, so that our basis has to work outside our code."""
    logits = partial(joint_logits, model)
    base, last = model.to_tokens(drawn.base), torch.full((len(drawn.base),), -1)
    source = interchange.collect_activations(
        model, site.hook, model.to_tokens(drawn.source), logits, positions=last
    )
    swapped, unchanged = (
        interchange.intervened_logits(model, site.hook, swap, base, source, logits, positions=last)
        .argmax(-1)
        .eq(joint_labels(model.task, drawn.target))
        .float()
        .mean()
        for swap in (interchange.SubspaceInterchange(basis, strength) for strength in (1.0, 0.0))
    )
    return float((swapped - unchanged) / (1 - unchanged))
