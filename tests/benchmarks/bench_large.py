"""A model of Llama 3's shape, with 8 billion random weights in bfloat16. It needs a GPU."""

from functools import partial

import torch
import transformers
from bench_language import by_hand, patch_scores, with_cache
from outsiders import TOKEN_LISTS, make_tokenizer

import factorlens as fl
from factorlens.core.progress import silenced
from harness import in_turn, print_ratios, timed

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
SIZES += ("num_attention_heads", "num_key_value_heads")
LLAMA_3, TINY = (128_256, 4096, 14_336, 32, 32, 8), (512, 16, 32, 2, 4, 2)


def run(setup):
    if setup.device.type == "cpu" and not setup.trial:
        return
    sizes = dict(zip(SIZES, setup.pick(LLAMA_3, TINY), strict=True))
    config = transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with setup.device:
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    task = fl.make_task("text_relations", relations=TOKEN_LISTS, n_context=10, held_out=0)
    model, n_episodes = fl.wrap(plain, task, tokenizer=make_tokenizer()), setup.pick(256, 20)
    by_cache = partial(with_cache, plain, plain.model.layers)
    contenders = {
        "factorlens": partial(patch_scores, model, n_episodes),
        "by hand, with a key-value cache": partial(
            by_hand, by_cache, model, n_episodes, n_episodes
        ),
    }
    with torch.no_grad(), silenced():
        seconds, scores = in_turn(contenders, setup.pick(3, 1))
        title = f"A task vector at each layer, {n_episodes} prompts of 43 tokens. The goal is 2"
        print_ratios(title + " times.", seconds)
        print("\nA function vector from all heads. The goal is 6 s.")
        for metric in ("first_token", "accuracy"):
            options = {"metric": metric, "n_episodes": setup.pick(128, 20)}
            seconds, _ = timed(partial(fl.function_vector, model, task, "first", **options))
            print(f"  {metric:<44}{seconds:>8.1f} s", flush=True)
    if setup.device.type == "cuda":
        print(f"\nAt most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB were allocated.")
    torch.testing.assert_close(*scores.values(), rtol=0.1, atol=0)  # in bfloat16
