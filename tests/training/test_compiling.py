"""With backends that generate no code, which take seconds where the real one takes a minute."""

import pandas as pd
import pytest
import torch
from gpu.simulated_gpu import DEVICE, SimulatedGPU
from gpu.variants import VARIANTS

import factorlens as fl
from helpers import tiny

pytestmark = pytest.mark.filterwarnings("error:torch.compile failed")


class Compiler:
    """Stands in for torch's backend, and counts the graphs that it gets and their runs."""

    def __init__(self):
        self.n_graphs = self.n_runs = 0
        self.prepare = lambda graph, inputs: graph.forward

    def __call__(self, graph, inputs):
        self.n_graphs += 1
        prepared = self.prepare(graph, inputs)

        def run(*inputs):
            self.n_runs += 1
            return prepared(*inputs)

        return run


@pytest.fixture
def compiler(monkeypatch):
    backend, compile = Compiler(), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, mode, **rest: compile(f, backend=backend, **rest)
    )
    yield backend
    torch.compiler.reset()


def train(model, **options):
    defaults = {"steps": 8, "batch_size": 4, "progress": False, "device": "cpu"}
    return fl.train(model, model.task, **{**defaults, **options})


def smallest():
    return tiny("implicit", n_layers=1, attn_only=True)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "lstm"])
def test_a_few_whole_graphs_serve_every_length_and_give_the_same_run(compiler, name):
    options = {"n_context": lambda step: 2 + step % 4}
    compiled = train(VARIANTS[name](), compile=True, **options)
    assert compiler.n_runs == 8
    assert compiler.n_graphs <= 3  # the first length, any, and one that equals another size
    pd.testing.assert_frame_equal(compiled.history, train(VARIANTS[name](), **options).history)
    assert compiler.n_runs == 8


def test_a_hook_runs_from_the_step_at_which_a_callback_adds_it(compiler):
    model, calls = smallest(), []

    def hook_steps_4_and_5(progress):
        if progress.step == 3:
            model.add_hook("blocks.0.attn.hook_pattern", lambda value, hook: calls.append(1))
        elif progress.step == 5:
            model.reset_hooks()

    assert train(model, compile=True, callbacks=[hook_steps_4_and_5]).model is model
    assert (len(calls), compiler.n_graphs, compiler.n_runs) == (2, 1, 6)
    assert "blocks.0.attn.hook_pattern" in model.run_with_cache(model.task.sample(1))[1]
    assert compiler.n_runs == 6


def test_an_ablation_that_a_callback_starts_takes_effect(compiler):
    def run(compile):
        model = smallest()
        ablation = model.ablate_attention()

        def ablate(progress):
            return ablation.__enter__() if progress.step == 3 else None

        return train(model, compile=compile, callbacks=[ablate]).history

    pd.testing.assert_frame_equal(run(True), run(False))


def test_runs_do_not_use_up_each_others_compilations(compiler):
    train(smallest())  # einops fills a cache at its first call, which costs a compilation
    with torch._dynamo.config.patch(cache_size_limit=1):
        for n_context in (2, 3):
            train(smallest(), compile=True, n_context=n_context)
    assert compiler.n_runs == 16


def fail(*arguments):
    raise RuntimeError("no compiler here")


def fail_in_the_backward_pass(graph, inputs):
    def run(*inputs):
        outputs = graph(*inputs)
        outputs[0].register_hook(fail)
        return outputs

    return run


@pytest.mark.parametrize("prepare", [fail, fail_in_the_backward_pass])
def test_if_compiling_fails_training_warns_once_and_goes_on(compiler, prepare):
    compiler.prepare = prepare
    with pytest.warns(UserWarning, match="goes on uncompiled.*no compiler here") as caught:
        run = train(smallest(), compile=True)
    assert sum("uncompiled" in str(each.message) for each in caught) == 1
    assert run.model.fingerprint() == train(smallest()).model.fingerprint()


def test_an_error_of_the_task_is_not_blamed_on_the_compiler(compiler, monkeypatch):
    model = smallest()
    monkeypatch.setattr(model.task, "loss", lambda *given: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, compile=True)


@pytest.mark.parametrize(
    ("kind", "options", "modes"),
    [
        ("gpt2", {"steps": 10_000}, ["reduce-overhead"]),
        ("gpt2", {"steps": 10_000, "n_context": (2, 4)}, [None]),
        ("gpt2", {"steps": 9_999}, []),
        ("gpt2", {"steps": 10_000, "compile": False}, []),
        ("gpt2", {"steps": 10_000, "device": "cpu"}, []),
        ("lstm", {"steps": 10_000}, []),
    ],
)
def test_by_default_only_long_runs_on_cuda_are_compiled(kind, options, modes, monkeypatch):
    model, asked = tiny(kind), []
    monkeypatch.setattr(torch, "compile", lambda function, mode, **rest: asked.append(mode))
    with SimulatedGPU().installed(), pytest.raises(RuntimeError, match="no compiler"):
        train(model, **{"device": DEVICE, **options}, callbacks=[fail])
    assert asked == modes
