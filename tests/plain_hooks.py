"""Checks two shipped models' mechanisms with nothing but hooks. It prints the docs' table.

The base gets some tokens' activations from the true counterfactual, or the difference between
the mean activations of other episodes that have the new latent and the old one.
"""

import torch

import factorlens as fl

N_PAIRS, N_OTHERS = 256, 24
LATENTS = {"alchemy-implicit": "potion_map", "hidden-factor-fix-and-rnd": "factor"}


def mean_activations(model, latents, n_context, hooks):
    task, draw, total = model.task, fl.Draw(torch.Generator().manual_seed(1), "test"), 0
    for _ in range(N_OTHERS):
        x, y = task.sample_examples(N_PAIRS, n_context, 1, latents, draw)
        x = task.render(x, draw)
        others = fl.Episodes(x[:, :-1], y[:, :-1], x[:, -1:], y[:, -1:])
        cache = model.run_with_cache(others, names_filter=hooks)[1]
        total += torch.stack([cache[hook] for hook in hooks])
    return total / N_OTHERS


@torch.no_grad()
def check(name, latent):
    model = fl.load(name)
    task, hooks = model.task, [site.hook for site in model.default_sites()]
    base, _, target = task.counterfactuals(N_PAIRS, latent, seed=0)
    before, after = (model.run_with_cache(e, names_filter=hooks)[1] for e in (base, target))
    old, new = (mean_activations(model, e.latents, base.n_context, hooks) for e in (base, target))

    def accuracy(episodes, *edits):
        answers = model.run_with_hooks(episodes, fwd_hooks=list(edits))[:, -1:]
        return float(task.score(answers, target).mean())

    def effect(hook, tokens, change):
        def add(activation, hook):
            activation[:, tokens] += change[:, tokens]

        return (accuracy(base, (hook, add)) - accuracy(base)) / (accuracy(target) - accuracy(base))

    for where, tokens in {"query": slice(-1, None), "examples": slice(-1)}.items():
        changes = {"true": [after[hook] - before[hook] for hook in hooks], "mean": new - old}
        for kind, by_layer in changes.items():
            effects = [effect(h, tokens, each) for h, each in zip(hooks, by_layer, strict=True)]
            print(name, where, kind, *(f"{each:z.2f}" for each in effects))


if __name__ == "__main__":
    for name, latent in LATENTS.items():
        check(name, latent)
