"""Measurements, made with plain hooks, that each model has the mechanism claimed for it."""

import torch

import factorlens as fl
from exam.network import Tokens, encode, gap

N_EPISODES = 384


def run(network, tokens, hooks=()):
    return network.run_with_hooks(tokens, fwd_hooks=list(hooks))


def answers(task, output):
    return output.softmax(-1) if isinstance(task.y, fl.Categorical) else output


def loss(task, predictions, episodes):
    """The squared error, or the share of wrong classes."""
    wanted = task.g(episodes.x_query, episodes.latents)
    if isinstance(task.y, fl.Categorical):
        return (predictions.argmax(-1) != wanted).float().mean().item()
    return (predictions - wanted).square().mean().item()


def context_free(task, episodes):
    """The mean of g over the prior, which is the best answer without the context."""
    draws = [task.sample(N_EPISODES, seed=100 + i).latents for i in range(24)]
    return torch.stack([encode(task.g(episodes.x_query, z), task.y) for z in draws]).mean(0)


def decodable(features, values):
    """The held-out R² of a ridge regression."""
    features = torch.cat([features, torch.ones(len(features), 1)], 1).double()
    values, half = values.double(), len(features) // 2
    gram = features[:half].T @ features[:half] + 1e-2 * torch.eye(features.shape[1])
    weights = torch.linalg.solve(gram, features[:half].T @ values[:half])
    errors = features[half:] @ weights - values[half:]
    return (1 - errors.square().mean(0).sum() / values[half:].var(0).sum()).item()


def take_from(cache, where):
    return lambda value, hook: torch.where(where[..., None], cache[hook.name], value)


def hear_strangers(network, tokens, cache):
    """Hooks under which examples hear the other examples of an unrelated episode."""
    t = Tokens(tokens)
    foreign = (t.example[:, :, None] & t.example[:, None] & (gap(t.number) != 0))[:, None]
    seen = {}

    def remember(value, hook):
        seen[hook.name[-1]] = value

    def stranger(hook, name):
        return cache[hook.name.rsplit("hook_", 1)[0] + "hook_" + name].roll(1, 0)

    def rescore(scores, hook):
        other = torch.einsum("bqhd,bkhd->bhqk", seen["q"], stranger(hook, "k"))
        return torch.where(foreign & scores.isfinite(), other / seen["q"].shape[-1] ** 0.5, scores)

    def remix(z, hook):
        change = stranger(hook, "v") - seen["v"]
        return z + torch.einsum("bhqk,bkhd->bqhd", seen["n"] * foreign, change)

    steps = {"q": remember, "v": remember, "attn_scores": rescore, "pattern": remember, "z": remix}
    layers = range(len(network.blocks))
    return [(f"blocks.{i}.attn.hook_{name}", step) for i in layers for name, step in steps.items()]


@torch.no_grad()
def measure(record, format):
    """Figures for one model, from episodes that differ only in the latent.

    - `skill`: the share of the context-free loss that the model removes.
    - `moves`: the variance of the answers' change, over twice the variance of the answers.
    - `by_holders`, `by_two`: the share of that change made by patching the holders, or the best
      two adjacent examples.
    - `unheard`: the share that is left when examples hear only strangers.
    - `transplanted`: the skill when the query gets what attention fetched for another query.
    - `in_holders`, `in_raw`, `in_examples`: R² for the latent from the holders, and from the mean
      example before and after it is processed.
    """
    task, network = record.task, record.model.model
    base, _, target = task.counterfactuals(N_EPISODES, record.latent, seed=7, split=record.split)
    before, after = format.tokens(base), format.tokens(target)
    (old, old_cache), (new, cache) = network.run_with_cache(before), network.run_with_cache(after)
    floor = loss(task, context_free(task, target), target)
    change = answers(task, new) - answers(task, old)
    found = {
        "skill": 1 - loss(task, new, target) / floor,
        "moves": (change.square().mean() / (2 * answers(task, new).var(0).mean())).item(),
    }

    def share(end, start=old):
        moved = answers(task, end) - answers(task, start)
        return ((moved * change).sum() / change.square().sum().clamp(min=1e-6)).item()

    t, has_attention = Tokens(after), hasattr(network, "blocks")
    streams = ["hook_state"]
    if has_attention:
        # A patch starts at the first block in which the query reads another token.
        reads = [bool(mask(t)[:, -1, :-1].any()) for mask in network.masks]
        streams = [f"blocks.{i}.hook_resid_pre" for i in range(reads.index(True), len(reads))]

    def patched(where):
        return share(run(network, before, [(name, take_from(cache, where)) for name in streams]))

    found["by_holders"] = patched(t.holder)
    firsts = range(1, int(t.number.max()))
    found["by_two"] = max(patched(t.example & ((t.number - i) // 2 == 0)) for i in firsts)

    if has_attention:
        start = run(network, before, hear_strangers(network, before, old_cache))
        found["unheard"] = share(run(network, after, hear_strangers(network, after, cache)), start)
        asking_else = torch.cat([after[:, :-1], after[:, -1:].roll(1, 0)], 1)
        fetched = network.run_with_cache(asking_else)[1]
        outs = [f"blocks.{i}.hook_attn_out" for i, is_read in enumerate(reads) if is_read]
        swapped = run(network, after, [(name, take_from(fetched, t.query)) for name in outs])
        found["transplanted"] = 1 - loss(task, swapped, target) / floor

    space = task.latents[record.latent]
    if not isinstance(space, fl.Opaque):
        values = encode(target.latents[record.latent][:, None], space).flatten(1)
        last = cache[f"blocks.{len(reads) - 1}.hook_resid_post" if has_attention else "hook_state"]

        def pooled(resid, where):
            return (resid * where[..., None]).sum(1) / where.sum(1, keepdim=True).clamp(min=1)

        found["in_holders"] = decodable(pooled(last, t.holder), values)
        found["in_raw"] = decodable(pooled(cache["hook_embed"], t.example), values)
        found["in_examples"] = decodable(pooled(cache[streams[0]], t.y), values)
    return found
