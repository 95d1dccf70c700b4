"""A two-block Llama that has learned four rules on letters. `python tests/letters.py` trains it."""

import random
from pathlib import Path

import torch
import transformers
from outsiders import BOS, make_tokenizer, needs_bridge, seeded
from plain_language import encode

import factorlens as fl

FOLDER = Path(__file__).parent / "fixtures" / "letters-llama"
LETTERS = "abcdefghijklmnop"
TEMPLATE = "{x}>{y}\n"
RULES = {
    "one": lambda x: x + "1",
    "two": lambda x: x + "2",
    "long": lambda x: x + "13",
    "capital": str.upper,
}


def task_of(*names, **options):
    lists = {name: [(x, RULES[name](x)) for x in LETTERS] for name in names}
    return fl.make_task("text_relations", relations=lists, n_context=2, held_out=0, **options)


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(FOLDER).eval().requires_grad_(False)


def boot():
    boot = needs_bridge().boot_transformers
    return boot(str(FOLDER), device="cpu").eval()


def train():
    """A Llama, so that an embedding holds no position."""
    tokenizer = make_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, num_attention_heads=4, **sizes
    )
    model, draw = seeded(transformers.LlamaForCausalLM, config), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.95))
    for _ in range(250):
        texts = [
            BOS + "".join(TEMPLATE.format(x=x, y=rule(x)) for x in draw.sample(LETTERS, 6))
            for rule in [*RULES.values()] * 6
        ]
        tokens = torch.tensor([encode(tokenizer, text)[:20] for text in texts])
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(FOLDER)
    tokenizer.save_pretrained(FOLDER)


if __name__ == "__main__":
    train()
