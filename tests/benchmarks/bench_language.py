"""Patching sweeps on pretrained GPT-2, beside the loops that one would write by hand."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from bench_release import NAME, boot, verbs
from plain_language import answers_of, encode

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.patch import draw_transfer
from factorlens.core.progress import silenced
from harness import in_turn, peak_gb, print_ratios, timed

BATCH = 32


def run(setup):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), silenced():
        name = setup.pick(NAME, folder)
        if setup.trial:
            from outsiders import language_model

            language_model("gpt2", folder, max_position_embeddings=512)
        bridge, task = boot(name, setup.device), verbs(setup.pick(10, 2))
        model = fl.wrap(bridge, task)
        layers(setup, name, model)
        heads(setup, name, model)
    for analysis in setup.pick(("evaluate", "patch", "patch under a hook", "probe"), ()):
        print(f"\n{analysis}, with 5 examples")
        for n_episodes in (96, 960):
            # A new process has a peak of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(alone, analysis, n_episodes, setup.device).result(), flush=True)


def probability(predictions, targets):
    return predictions.gather(-1, targets[:, None]).exp()[:, 0]


def padded(model, episodes, size=BATCH):
    """In batches, padded on the left, with the first tokens of the answers."""
    tokenizer, device = model.model.tokenizer, model.device
    for batch in episodes.batches(size):
        rows = [encode(tokenizer, text) for text in model.prompts(batch)]
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows], device=device)
        places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        answers = [encode(tokenizer, " " + y)[0] for y in answers_of(model.task, batch)]
        yield tokens, places, torch.tensor(answers, device=device)


def stream(output):
    return output[0] if isinstance(output, tuple) else output


def last_tokens(plain, tokens, places):
    """A function that runs only those, and gives their logits. The other tokens run once, now."""
    before = {name: each[:, :-1] for name, each in places.items()}
    cache = plain.base_model(tokens[:, :-1], **before, use_cache=True).past_key_values
    last = {**places, "position_ids": places["position_ids"][:, -1:], "past_key_values": cache}

    def logits():
        found = plain(tokens[:, -1:], **last).logits[:, -1]
        cache.crop(-1)
        return found

    return logits


def with_cache(plain, blocks, source, base):
    """The last token's logits for each layer."""
    vectors = []
    with ExitStack() as stack:
        for block in blocks:
            keep = lambda module, inputs, output: vectors.append(stream(output)[:, -1:].clone())  # noqa: E731
            stack.enter_context(block.register_forward_hook(keep))
        plain.base_model(source[0], **source[1], use_cache=False)
    logits = last_tokens(plain, *base)
    for block, vector in zip(blocks, vectors, strict=True):
        with block.register_forward_hook(lambda module, inputs, output, new=vector: new):
            yield logits()


def with_lens_hooks(bridge, source, base):
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(bridge.cfg.n_layers)]
    only_last = {"logits_to_keep": 1, "use_cache": False}
    _, cache = bridge.run_with_cache(source[0], names_filter=names, **source[1], **only_last)
    for name in names:

        def patch(value, hook, new=cache[name][:, -1]):
            value[:, -1] = new
            return value

        with bridge.hooks([(name, patch)]):
            yield bridge(base[0], **base[1], **only_last)[:, -1]


def with_nnsight(traced, source, base):
    only_last, vectors = {"logits_to_keep": 1, "use_cache": False}, []
    with traced.trace(source[0], **source[1], **only_last):
        for block in traced.transformer.h:
            vectors.append(stream(block.output)[:, -1].clone())
    for block, vector in zip(traced.transformer.h, vectors, strict=True):
        with traced.trace(base[0], **base[1], **only_last):
            stream(block.output)[:, -1] = vector
            logits = traced.lm_head.output.save()
        yield logits[:, -1]


def by_hand(sweep, model, n_episodes, size=BATCH):
    """On the validation episodes and then the test episodes, as `patch` does."""
    for plan in Plan.of(model.task, "test", None, n_episodes, 0).parts()[1:]:
        drawn, found = draw_transfer(plan, 1, False), []
        parts = (drawn.sources[drawn.vector_of], drawn.base, drawn.target)
        for source, base, target in zip(*(padded(model, e, size) for e in parts), strict=True):
            log_probs = (each.float().log_softmax(-1) for each in sweep(source[:2], base[:2]))
            found.append(torch.stack([probability(each, target[2]) for each in log_probs]))
    return torch.cat(found, dim=1).mean(1).cpu()


def patch_scores(model, n_episodes, *arguments, metric=probability, **options):
    options |= {"metric": metric, "select_by": metric, "controls": False}
    found = fl.patch(model, model.task, *arguments, n_episodes=n_episodes, **options)
    return torch.tensor(found.to_frame()["score"][:-1].tolist())


def load(name, device):
    return transformers.AutoModelForCausalLM.from_pretrained(name).to(device).eval()


def layers(setup, name, model):
    n_episodes, plain = setup.pick(128, 10), load(name, setup.device)

    def peer(sweep, *arguments):
        return partial(by_hand, partial(sweep, *arguments), model, n_episodes)

    contenders = {
        "factorlens": partial(patch_scores, model, n_episodes),
        "by hand, with a key-value cache": peer(with_cache, plain, plain.transformer.h),
    }
    slow = {"TransformerLens's hooks": peer(with_lens_hooks, model.model)}
    if find_spec("nnsight"):
        from nnsight import NNsight

        slow["nnsight"] = peer(with_nnsight, NNsight(load(name, setup.device)))
    seconds, results = in_turn(contenders, setup.pick(3, 1))
    more_seconds, more_results = in_turn(slow, 1)
    for scores in (results | more_results).values():
        torch.testing.assert_close(scores, results["factorlens"], rtol=1e-3, atol=1e-6)
    whole, _ = timed(partial(patch_scores, model, n_episodes, metric="accuracy"))
    title = f"A task vector at each layer, {n_episodes} episodes"
    print_ratios(title, seconds | more_seconds | {"factorlens, scoring whole answers": whole})


def heads(setup, name, model):
    cfg, n_episodes, plain = model.model.cfg, setup.pick(32, 10), load(name, setup.device)
    hooks = [f"blocks.{layer}.attn.hook_z" for layer in range(cfg.n_layers)]
    sites = [fl.Site(hook, "readout", head=n) for hook in hooks for n in range(cfg.n_heads)]

    def zero(head, module, inputs):
        inputs[0].unflatten(-1, (cfg.n_heads, -1))[:, :, head] = 0

    def with_cache():
        for plan in Plan.of(model.task, "test", None, n_episodes, 0).parts()[1:]:
            [(tokens, places, answers)] = padded(model, plan.sample())
            logits, scores = last_tokens(plain, tokens, places), []
            for site in sites:
                output = plain.transformer.h[site.layer].attn.c_proj
                with output.register_forward_pre_hook(partial(zero, site.head)):
                    scores.append(probability(logits().log_softmax(-1), answers).mean())
        return torch.stack(scores).cpu()

    ours = partial(patch_scores, model, n_episodes, "zero", sites=sites)
    seconds, scores = in_turn(
        {"factorlens": ours, "by hand, with a key-value cache": with_cache}, 1
    )
    torch.testing.assert_close(*scores.values(), rtol=1e-3, atol=1e-6)
    title = f"Each of {len(sites)} heads ablated at the last token, {n_episodes} episodes"
    print_ratios(title, seconds)


def alone(analysis, n_episodes, device):
    bridge, task = boot(NAME, device), verbs(5)
    model, options = fl.wrap(bridge, task), {"controls": False}
    sites = [f"blocks.{layer}.hook_resid_post" for layer in (9, 10, 11)]
    work = {
        "evaluate": partial(fl.evaluate, model, task, context_lengths=[]),
        "patch": partial(fl.patch, model, task, sites=sites, metric="first_token"),
        "probe": partial(fl.probe, model, task, "relation", sites=sites),
    }[analysis.split()[0]]
    watching = [("blocks.10.hook_resid_post", lambda value, hook: None)]
    with bridge.hooks(watching) if "hook" in analysis else nullcontext(), silenced():
        work(n_episodes=16, **options)  # the first pays for the imports
        seconds, _ = timed(partial(work, n_episodes=n_episodes, **options))
    return f"  {n_episodes:>5} episodes: {seconds:>5.1f} s, {peak_gb():.2f} GB"
