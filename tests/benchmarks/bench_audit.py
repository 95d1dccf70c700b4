"""Default audits of the shipped models and of pretrained GPT-2."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import factorlens as fl
from harness import peak_gb, timed

MOST_SECONDS, MOST_GB = 240, 3


def run(setup):
    names = setup.pick(list(fl.list_models().index), ["linear-regression-explicit"])
    audit = partial(fl.audit, progress=False)
    tiny = {"n_episodes": 64, "steps": 2, "maps": False}
    print("\nDefault audits")
    for number, name in enumerate(names):
        model = fl.load(name).to(setup.device)
        if not number and not setup.trial:
            audit(model, model.task, **tiny)  # the first pays for the imports
        seconds, found = timed(partial(audit, model, model.task, **setup.pick({}, tiny)))
        mechanisms = [verdict.mechanism for verdict in found.verdicts.values()]
        print(f"  {name:<30}{seconds:>6.1f} s  {mechanisms}", flush=True)
    print(f"\nGPT-2 on past against -ing. The targets: {MOST_SECONDS} s and {MOST_GB} GB.")
    for seed in setup.pick(range(3), ()):
        # A new process has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(audit_gpt2, seed, str(setup.device)).result(), flush=True)


def audit_gpt2(seed, device):
    from transformer_lens.model_bridge import TransformerBridge

    gpt2 = TransformerBridge.boot_transformers("openai-community/gpt2", device=device)
    task = fl.make_task("word_relation", relations=["past", "ing"])
    model = fl.wrap(gpt2, task, template=" {x}: {y}\n")
    seconds, found = timed(lambda: fl.audit(model, task, progress=False, seed=seed))
    verdict = found.verdicts["relation"]
    assert verdict.mechanism == "summary", verdict.text
    assert (verdict.site.position, verdict.site.layer in (7, 8, 9)) == ("readout", True)
    return f"  seed {seed}: {seconds:.0f} s, {peak_gb():.2f} GB. {verdict.text}"
