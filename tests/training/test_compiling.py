"""With backends that generate no code, which take seconds where the real one takes a minute."""

import warnings

import pandas as pd
import pytest
import torch
from gpu.simulated_gpu import DEVICE
from gpu.simulated_graphs import simulated_graphs
from gpu.variants import VARIANTS

import factorlens as fl
from factorlens.models.nn.blocks import Block
from factorlens.training import training_pass
from helpers import classification, tiny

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
    monkeypatch.setattr(torch, "compile", lambda f, **rest: compile(f, backend=backend, **rest))
    yield backend
    torch.compiler.reset()


def train(model, **options):
    defaults = {"steps": 8, "batch_size": 4, "progress": False, "device": "cpu"}
    return fl.train(model, model.task, **{**defaults, **options})


def smallest():
    return tiny("implicit", n_layers=1, attn_only=True)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_few_graphs_of_a_block_serve_every_length_and_give_the_same_run(compiler, name):
    options = {"n_context": lambda step: 2 + step % 4}
    compiled = train(VARIANTS[name](), compile=True, **options)
    n_runs = 8 * sum(isinstance(part, Block) for part in compiled.model.modules())
    assert compiler.n_runs == n_runs
    assert compiler.n_graphs <= 6  # the last block and the predictor's differ from the others
    pd.testing.assert_frame_equal(compiled.history, train(VARIANTS[name](), **options).history)
    assert compiler.n_runs == n_runs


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


def test_no_step_with_a_hook_of_trains_is_compiled(compiler):
    hooks = [("blocks.0.attn.hook_z", lambda value, hook: -value, range(3, 5))]
    compiled = train(smallest(), compile=True, hooks=hooks)
    assert compiler.n_runs == 6
    pd.testing.assert_frame_equal(compiled.history, train(smallest(), hooks=hooks).history)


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


def test_the_short_batch_at_an_epochs_end_runs_uncompiled(compiler):
    train(smallest(), compile=True, n_context=4, episodes=14)
    assert compiler.n_runs == 6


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
    ("kind", "options", "dynamic"),
    [
        ("gpt2", {}, [False]),
        ("gpt2", {"steps": 9_000}, []),
        ("gpt2", {"batch_size": 32}, []),
        ("gpt2", {"n_context": (39, 40)}, []),
        ("gpt2", {"episodes": 1000}, [False]),
        ("gpt2", {"compile": False}, []),
        ("gpt2", {"device": "cpu"}, []),
        ("lstm", {}, []),
        ("gpt2", {"compile": True, "steps": 2, "n_context": (39, 40)}, [None]),
    ],
)
def test_by_default_only_runs_that_repay_it_are_compiled(kind, options, dynamic, monkeypatch):
    """At the size of Fu et al., 20 s are repaid after 10,000 steps."""
    model, asked = fl.make_model(kind, classification(n_context=40), size="paper"), []
    monkeypatch.setattr(torch, "compile", lambda function, dynamic, **rest: asked.append(dynamic))
    options = {"device": DEVICE, "steps": 11_000, "batch_size": 128, **options}
    with simulated_graphs(), pytest.raises(RuntimeError, match="no compiler"):
        train(model, **options, callbacks=[fail])
    assert asked == dynamic


@pytest.mark.parametrize("failing_call", [None, 1, 3])
def test_compiled_blocks_are_recorded_once_they_have_run_twice(failing_call, monkeypatch):
    calls = []

    def compile(function, **options):
        def run(*inputs):
            calls.append(graphs.n_recorded)
            return fail() if len(calls) == failing_call else function(*inputs)

        return run

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(training_pass, "_SECONDS_TO_COMPILE", 0)
    with simulated_graphs() as (_, graphs), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run, plain = (
            train(smallest(), device=DEVICE, n_context=4, compile=each) for each in (None, False)
        )
    pd.testing.assert_frame_equal(run.history, plain.history)
    assert len(caught) == (failing_call is not None)
    assert (len(calls), graphs.n_replayed) == {None: (3, 12), 1: (1, 14), 3: (9, 0)}[failing_call]
