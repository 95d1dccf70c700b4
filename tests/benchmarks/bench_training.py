"""A whole training step: sampling, both passes, clipping and a fused AdamW update."""

import statistics
import warnings
from functools import partial

import torch

import factorlens as fl
from factorlens.models.nn.kernels import linear
from factorlens.training.train import has_native_bf16
from harness import now, print_ratios, timed
from peers import installed_twins

BATCHES = {"cpu": 32, "cuda": 128}  # the second is that of Fu et al.
N_CONTEXT, N_QUERY = 40, 2
N_TOKENS = 2 * N_CONTEXT + N_QUERY
LR = 1e-4


def run(setup):
    task = fl.make_task("hidden_factor", items="code", n_context=N_CONTEXT)
    ours = fl.make_model("gpt2", task, size="paper", **setup.size).to(setup.device)
    twins = installed_twins(ours, N_TOKENS)
    check_agreement(task, ours, twins)
    if setup.compile or (setup.device.type == "cuda" and not setup.trial):
        fastest = next(twin for name, twin in twins.items() if "gelu_pytorch_tanh" in name)
        twins["Hugging Face, under torch.compile"] = torch.compile(fastest, mode="reduce-overhead")
    batch = BATCHES[setup.device.type]
    steps, rounds = setup.pick((5, 11) if setup.device.type == "cpu" else (100, 5), (2, 1))
    if setup.compile:  # each round would compile again
        steps, rounds = steps * rounds, 1
    for precision in ("fp32", "bf16"):
        if precision == "bf16" and not (setup.trial or has_native_bf16(setup.device)):
            print("\nThis device has no native bfloat16, so that step is not measured.")
            continue
        trainers = {"factorlens": partial(train_ours, ours, setup.compile or None)}
        trainers |= {name: partial(train_twin, twin, ours) for name, twin in twins.items()}
        seconds = {name: [] for name in trainers}
        for _ in range(rounds):
            for name, train in trainers.items():
                seconds[name].append(time_a_step(partial(train, steps, precision), steps))
        per_step = {name: statistics.median(each) for name, each in seconds.items()}
        title = f"A training step in {precision}, {batch} by {N_TOKENS} tokens"
        print_ratios(title + ", with our blocks compiled" * setup.compile, per_step)
        rate = batch * matmul_flops(ours.cfg) / per_step["factorlens"]
        peak = matmul_peak(setup, precision)
        print(f"  {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a matmul peak of {peak / 1e9:.0f}")


def check_agreement(task, ours, twins):
    """The last query is left out: in our model it does not see the one before it."""
    episodes = task.sample(4, n_query=N_QUERY, seed=0).to(ours.device)
    with torch.no_grad():
        expected = ours(episodes)[:, :-1]
        for name, twin in twins.items():
            found = twin(ours.to_tokens(episodes), N_CONTEXT)[:, :-1]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, msg=name)


def time_a_step(train, steps):
    """The first steps are left out, since they allocate the optimiser's state, and may compile."""
    first, marks = 1 + steps // 10, []

    def after(step):
        if step in (first, steps):
            marks.append(now())

    train(after)
    return (marks[1] - marks[0]) / (steps - first)


def train_ours(model, compile, steps, precision, after):
    options = {"batch_size": BATCHES[model.device.type], "optimizer": "adamw", "lr": LR}
    options |= {"precision": precision, "device": model.device, "compile": compile}
    options["callbacks"] = [lambda progress: after(progress.step)]
    with warnings.catch_warnings():
        # Or the figure would be mislabelled.
        warnings.filterwarnings("error", "torch.compile failed|A step could not be recorded")
        fl.train(model, model.task, steps=steps, n_query=N_QUERY, progress=False, **options)


def train_twin(twin, ours, steps, precision, after):
    optimizer, task = torch.optim.AdamW(twin.parameters(), LR, fused=True), ours.task
    batch = BATCHES[ours.device.type]
    for step in range(1, steps + 1):
        episodes = task.sample(batch, n_query=N_QUERY, seed=step, device=ours.device)
        tokens = ours._encode(episodes, check_values=False)
        with torch.autocast(ours.device.type, torch.bfloat16, enabled=precision == "bf16"):
            predictions = twin(tokens, N_CONTEXT)
        task.loss(predictions.float(), episodes).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after(step)


def matmul_flops(cfg):
    """Of the blocks, for an episode. Backward takes twice forward, and attention is not halved."""
    per_token = 4 * cfg.d_model**2 + 2 * cfg.d_model * cfg.d_mlp + 2 * N_TOKENS * cfg.d_model
    return 3 * 2 * per_token * cfg.n_layers * N_TOKENS


def matmul_peak(setup, precision):
    """The best rate that torch reaches on large square matrices, by either of its libraries."""
    dtype, rates = torch.bfloat16 if precision == "bf16" else torch.float32, []
    for n in setup.pick((1024, 2048) if setup.device.type == "cpu" else (4096, 8192), (64,)):
        matrix = torch.ones(n, n, dtype=dtype, device=setup.device)
        for multiply in (partial(torch.mm, matrix), partial(linear, matrix[None], bias=matrix[0])):
            seconds = [timed(partial(multiply, matrix))[0] for _ in range(7)]
            rates.append(2 * n**3 / statistics.median(seconds))
    return max(rates)
