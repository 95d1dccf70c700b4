"""What we compute on language models, done again with Hugging Face's models and torch's hooks."""

import torch


def prompts_of(task, episodes, template=" {x}: {y}\n", prefix=""):
    texts = []
    for inputs, labels in zip(task.texts(episodes), episodes.y_context.tolist(), strict=True):
        shown = zip(inputs, labels, strict=False)
        context = "".join(template.format(x=x, y=task.labels[label]) for x, label in shown)
        query = template.partition("{y}")[0].format(x=inputs[-1]).rstrip(" ")
        texts.append(prefix + context + query)
    return texts


def answers_of(task, episodes):
    return [task.labels[label] for label in episodes.y_query[:, 0]]


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def generated(model, tokenizer, prompt, n_tokens, stop="\n"):
    """The greedy answer, up to the stop."""
    tokens = torch.tensor([encode(tokenizer, prompt)])
    said = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=n_tokens,
        pad_token_id=tokenizer.eos_token_id,
        eos_token_id=[tokenizer.eos_token_id, *encode(tokenizer, "\n")],
    )[0, tokens.shape[1] :]
    text = tokenizer.decode(said, clean_up_tokenization_spaces=False)
    return text.split(tokenizer.eos_token)[0].split("\n")[0].split(stop)[0].strip(" ")


@torch.no_grad()
def gpt2_head_effects(model, tokenizer, task, vector, heads, template=" {x}: {y}\n"):
    """For each `(layer, head)`: its indirect effect, and its mean output in the residual stream."""
    projections = [block.attn.c_proj for block in model.transformer.h]
    d_head = model.config.n_embd // model.config.n_head

    readout = None

    def probability(prompt, answer=()):
        nonlocal readout
        tokens = encode(tokenizer, tokenizer.bos_token + prompt)
        readout = len(tokens) - 1
        logits = model(torch.tensor([[*tokens, *answer]])).logits[0, readout:]
        odds = logits.softmax(-1)
        if vector.metric == "first_token" or not answer:
            return odds[0, list(answer[:1])].sum()
        likely = {*odds[-1].topk(8).indices.tolist(), *encode(tokenizer, "\n")}
        breaks = ("\n", "\r", tokenizer.eos_token)
        ends = [each for each in likely if tokenizer.decode(each).lstrip(" ").startswith(breaks)]
        return odds[range(len(answer)), answer].prod() * odds[-1, ends].sum()

    space = " " * (" {y}" in template)
    seen = {projection: [] for projection in projections}
    handles = [
        each.register_forward_pre_hook(lambda module, z: seen[module].append(z[0][0, -1]))
        for each in projections
    ]
    for prompt in prompts_of(task, vector.examples, template):
        probability(prompt)
    for handle in handles:
        handle.remove()

    def mean_probability():
        pairs = zip(
            prompts_of(task, vector.shuffled, template),
            answers_of(task, vector.shuffled),
            strict=True,
        )
        found = [probability(x, encode(tokenizer, space + y)) for x, y in pairs]
        return float(torch.stack(found).mean())

    before, found = mean_probability(), {}
    for layer, head in heads:
        columns, projection = slice(head * d_head, (head + 1) * d_head), projections[layer]
        mean = torch.stack(seen[projection]).mean(0)[columns]

        def patch(module, inputs, columns=columns, mean=mean):
            inputs[0][0, readout, columns] = mean

        with projection.register_forward_pre_hook(patch):
            found[layer, head] = mean_probability() - before, mean @ projection.weight[columns]
    return found
