"""Patching sweeps on pretrained GPT-2, beside the loops that one would write by hand."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from plain_language import answers_of, encode

import factorlens as fl
from factorlens.analysis.engine.plan import Plan
from factorlens.analysis.patch import draw_transfer
from factorlens.core.progress import silenced
from harness import in_turn, peak_gb, print_ratios, timed

NAME, BATCH = "openai-community/gpt2", 32


def verbs(n_context):
    forms = fl.make_task("word_relation").labels
    lists = {
        n: list(zip(forms[::3], forms[at::3], strict=True)) for n, at in (("past", 1), ("ing", 2))
    }
    return fl.make_task("text_relations", relations=lists, n_context=n_context)


def boot(name, device):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device=str(device))


def run(setup):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), silenced():
        name = setup.pick(NAME, folder)
        if setup.trial:
            from outsiders import language_model

            language_model("gpt2", folder, max_position_embeddings=512)
        bridge, task = boot(name, setup.device), verbs(setup.pick(10, 2))
        model = fl.wrap(bridge, task)
        layers(setup, name, model, task)
        heads(setup, model, task)
    for analysis in setup.pick(("evaluate", "patch", "patch under a hook", "probe"), ()):
        print(f"\n{analysis}, with 5 examples")
        for n_episodes in (96, 960):
            # A new process has a peak of its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(pool.submit(alone, analysis, n_episodes, setup.device).result(), flush=True)


def probability(predictions, targets):
    return predictions.gather(-1, targets[:, None]).exp()[:, 0]


def padded(model, episodes):
    """In batches, padded on the left, with the first tokens of the answers."""
    tokenizer, device = model.model.tokenizer, model.device
    for batch in episodes.batches(BATCH):
        rows = [encode(tokenizer, text) for text in model.prompts(batch)]
        width = max(map(len, rows))
        tokens = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows], device=device)
        places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        answers = [encode(tokenizer, " " + y)[0] for y in answers_of(model.task, batch)]
        yield tokens, places, torch.tensor(answers, device=device)


def stream(output):
    return output[0] if isinstance(output, tuple) else output


def with_cache(plain, source, base):
    """The last token's logits for each layer. The other tokens run once."""
    blocks, vectors = plain.transformer.h, []
    with ExitStack() as stack:
        for block in blocks:
            keep = lambda module, inputs, output: vectors.append(stream(output)[:, -1:].clone())  # noqa: E731
            stack.enter_context(block.register_forward_hook(keep))
        plain.transformer(source[0], **source[1], use_cache=False)
    tokens, places = base
    before = {name: each[:, :-1] for name, each in places.items()}
    cache = plain.transformer(tokens[:, :-1], **before, use_cache=True).past_key_values
    last = {**places, "position_ids": places["position_ids"][:, -1:], "past_key_values": cache}
    for block, vector in zip(blocks, vectors, strict=True):
        with block.register_forward_hook(lambda module, inputs, output, new=vector: new):
            yield plain(tokens[:, -1:], **last).logits[:, -1]
        cache.crop(-1)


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


def layers(setup, name, model, task):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(name).to(setup.device).eval()

    n_episodes = setup.pick(128, 10)
    plans = Plan.of(task, "test", None, n_episodes, 0).parts()[1:]

    def by_hand(sweep):
        for drawn in (draw_transfer(plan, 1, False) for plan in plans):
            parts = (drawn.sources[drawn.vector_of], drawn.base, drawn.target)
            found = [
                torch.stack(
                    [probability(x.log_softmax(-1), target[2]) for x in sweep(source[:2], base[:2])]
                )
                for source, base, target in zip(
                    *(padded(model, each) for each in parts), strict=True
                )
            ]
        return torch.cat(found, dim=1).mean(1).cpu()

    def ours(metric=probability):
        found = fl.patch(
            model, task, n_episodes=n_episodes, metric=metric, select_by=metric, controls=False
        )
        return torch.tensor(found.to_frame()["score"][:-1].tolist())

    contenders = {
        "factorlens": ours,
        "by hand, with a key-value cache": partial(by_hand, partial(with_cache, load())),
    }
    slow = {"TransformerLens's hooks": partial(by_hand, partial(with_lens_hooks, model.model))}
    if find_spec("nnsight"):
        from nnsight import NNsight

        slow["nnsight"] = partial(by_hand, partial(with_nnsight, NNsight(load())))
    seconds, results = in_turn(contenders, setup.pick(3, 1))
    more_seconds, more_results = in_turn(slow, 1)
    for scores in (results | more_results).values():
        torch.testing.assert_close(scores, results["factorlens"], rtol=1e-3, atol=1e-6)
    whole = {"factorlens, scoring whole answers": timed(partial(ours, "accuracy"))[0]}
    title = f"A task vector at each layer, {n_episodes} episodes"
    print_ratios(title, seconds | more_seconds | whole)


def heads(setup, model, task):
    """Whole passes cost the same for every head, so one head a layer is timed."""
    cfg, n_episodes = model.model.cfg, setup.pick(32, 10)
    hooks = [f"blocks.{layer}.attn.hook_z" for layer in range(cfg.n_layers)]
    sites = [fl.Site(hook, "readout", head=n) for hook in hooks for n in range(cfg.n_heads)]
    options = {"n_episodes": n_episodes, "metric": probability, "select_by": probability}
    seconds, found = timed(
        lambda: fl.patch(model, task, "zero", sites=sites, controls=False, **options)
    )

    def zero(value, hook):
        value[:, -1, 0] = 0
        return value

    def whole_passes():
        for episodes in map(Plan.sample, Plan.of(task, "test", None, n_episodes, 0).parts()[1:]):
            [(tokens, places, answers)], scores = padded(model, episodes), []
            for hook in hooks:
                with model.model.hooks([(hook, zero)]):
                    logits = model.model(tokens, **places, logits_to_keep=1, use_cache=False)
                scores.append(probability(logits[:, -1].log_softmax(-1), answers).mean().item())
        return scores

    of_some, scores = timed(whole_passes)
    ours = found.to_frame()["score"][: len(sites) : cfg.n_heads].tolist()
    torch.testing.assert_close(ours, scores, rtol=1e-3, atol=1e-6)
    title = f"Each of {len(sites)} heads ablated at the last token, {n_episodes} episodes"
    print_ratios(title, {"factorlens": seconds, "whole passes": of_some * cfg.n_heads})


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
