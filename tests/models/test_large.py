"""Models that outgrow one device, and an untrained control that takes no room."""

import inspect
import shutil
import subprocess
import sys
from functools import cache
from types import SimpleNamespace

import letters
import pandas as pd
import pytest
import torch
import transformers
from outsiders import KINDS, hugging_face_model, make_tokenizer, relation, transformer_lens_version

import factorlens as fl
from factorlens.analysis.engine.hooks import untrained_to_read
from factorlens.core import checks
from factorlens.models.wrapped import deferred
from factorlens.models.wrapped.deferred import Deferred, DeferringMatrices, loaded
from factorlens.models.wrapped.foreign import weights_of

pytestmark = pytest.mark.skipif(transformer_lens_version() < 3, reason="needs a bridge")

TASK = letters.task_of("one", "long", "capital")
FIRST = "blocks.0.hook_resid_post"
# Every public function of a model and a task, so that a new analysis is tested without a word here.
ANALYSES = [
    name
    for name in fl.__all__
    if inspect.isfunction(function := getattr(fl, name))
    and (function.__module__.startswith("factorlens.analysis") or name == "compare")
    and list(inspect.signature(function).parameters)[:2] == ["model", "task"]
]
ARGUMENTS = {"latent": "relation", "target": "relation", "value": "long"}
ARGUMENTS |= {"n_episodes": 128, "steps": 2, "context_lengths": [], "progress": False}


def places(model, on_disk):
    """A `device_map` for a model, in which the modules with these words in their names are out."""
    body = model.base_model_prefix
    parts = [name for name, _ in model.named_children() if name != body]
    for name, part in model.base_model.named_children():
        is_list = isinstance(part, torch.nn.ModuleList)
        parts += [f"{body}.{name}.{n}" for n in range(len(part))] if is_list else [f"{body}.{name}"]
    return {part: "disk" if any(word in part for word in on_disk) else "cpu" for part in parts}


def quantised(folder, bits, **options):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **options)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, quantization_config=config, device_map="cpu", dtype=torch.float32)


def wrapped(model, task=TASK, **options):
    return fl.wrap(model, task, template=letters.TEMPLATE, **options)


@cache
def bridge(kind):
    if "bits" in kind:
        own = quantised(letters.FOLDER, int(kind[0]))
        return wrapped(own.dequantize() if "unpacked" in kind else own).model
    where = places(letters.load(), [".1"] * (kind == "on disk"))
    return wrapped(letters.FOLDER, device_map=where).model


def subject(name, kind):
    if name == "in_weights_score":  # the letters have no item factor
        task = fl.make_task("word_relation", n_context=3)
        functions = {
            "to_tokens": lambda episodes: episodes.x.sum(-1) % 256,
            "to_predictions": lambda logits: logits[:, -1:, :1].expand(-1, -1, task.y.width),
            "positions": {"x": range(3), "query": -1},
        }
        return fl.wrap(bridge(kind), task, **functions), task
    task = letters.task_of("one", "capital") if name == "compare" else TASK  # by first tokens
    return wrapped(bridge(kind), task), task


@cache
def analysed(name, kind):
    (model, task), function = subject(name, kind), getattr(fl, name)
    wanted = inspect.signature(function).parameters
    arguments = {key: value for key, value in ARGUMENTS.items() if key in wanted}
    if "options" in wanted:
        arguments["n_episodes"] = ARGUMENTS["n_episodes"]
    if "subspace" in wanted and wanted["subspace"].default is not None:
        arguments["subspace"] = analysed("das", kind).subspace
    return function(model, task, **arguments)


def test_the_analyses_are_found():
    assert {"audit", "compare", "das", "function_vector", "in_weights_score"} < set(ANALYSES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_half_the_layers_on_disk_give_the_same_results(name, monkeypatch):
    expected = analysed(name, "in memory")
    monkeypatch.setattr(deferred, "_KEPT", 0)  # and so does a control that holds no weights
    found = analysed(name, "on disk")
    first, second = (block.mlp.out.weight for block in bridge("on disk").blocks)
    assert (isinstance(first, Deferred), isinstance(second, Deferred)) == (False, True)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame(), rtol=1e-6, atol=1e-6)
    assert found.origin == expected.origin


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n == "audit")) for n in ANALYSES]
)
def test_4_bits_give_the_results_of_the_weights_that_they_stand_for(name):
    found, expected = (analysed(name, kind).to_frame() for kind in ("4 bits", "4 bits, unpacked"))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.long] * (n != "function_vector")) for n in ANALYSES],
)
def test_8_bits_give_nearly_the_results_of_the_plain_model(name):
    """Their activations are rounded too, so no plain model is the same."""
    found, plain = analysed(name, "8 bits"), analysed(name, "in memory")
    if name == "audit":
        assert found.verdicts["relation"].mechanism == plain.verdicts["relation"].mechanism
    elif name == "compare":
        assert found.nearest == plain.nearest
    else:
        assert found.score == pytest.approx(plain.score, abs=0.1)
        assert found.controls.keys() == plain.controls.keys()


@pytest.mark.slow
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_keeps_its_logits_and_passes_gradients(bits, has_run, tmp_path):
    saved("llama", tmp_path, hidden_size=64, intermediate_size=64, num_key_value_heads=2)
    task, tokens = relation(), torch.tensor([[5, 6, 7, 8]])
    own, expected = quantised(tmp_path, bits), quantised(tmp_path, bits)(tokens).logits.detach()
    if has_run:
        with torch.no_grad():
            own(tokens)
    model, plain = fl.wrap(own, task), fl.wrap(tmp_path, task, device="cpu")
    with torch.no_grad():
        for logits in (model.model(tokens), own(tokens).logits):
            assert (logits - expected).norm() < 0.03 * expected.norm()  # a CPU may use bfloat16

    def gradient(wrapped):
        shift = torch.zeros(64, requires_grad=True)
        hooks = [("blocks.0.hook_resid_pre", lambda value, hook: value + shift)]
        outputs = wrapped.run_with_hooks(task.sample(8, seed=0), fwd_hooks=hooks)
        return torch.autograd.grad(outputs[..., 0].sum(), shift)[0]

    assert torch.cosine_similarity(gradient(model), gradient(plain), dim=0) > 0.8
    assert model.fingerprint() != plain.fingerprint()
    assert model.untrained(0).fingerprint() == plain.untrained(0).fingerprint()
    with pytest.raises(ValueError, match="cannot be cast or moved"):
        fl.wrap(own, task, dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fused"), [("gpt2", "c_attn"), ("gpt_neox", "query_key_value")])
def test_fused_layers_must_be_left_unquantised(kind, fused, tmp_path):
    saved(kind, tmp_path)
    for bits in (4, 8):
        with pytest.raises(ValueError, match=f"llm_int8_skip_modules.*{fused}"):
            fl.wrap(quantised(tmp_path, bits), relation())
    own = quantised(tmp_path, 8, llm_int8_skip_modules=[fused, "lm_head", "embed_out"])
    model, tokens = fl.wrap(own, relation()), torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model.model(tokens), own(tokens).logits)
    assert model.untrained(0) is not None


def saved(kind, folder, **options):
    for each in (make_tokenizer(), plain := hugging_face_model(kind, **options)):
        each.save_pretrained(folder)
    return plain


def held(model):
    """The matrices that take memory."""
    return [w for w in weights_of(model.modules()) if w.ndim > 1 and not isinstance(w, Deferred)]


kinds = pytest.mark.parametrize(
    "kind",
    [
        kind
        if kind in ("gpt2", "gpt_neox", "gemma2")
        else pytest.param(kind, marks=pytest.mark.long)
        for kind in KINDS
    ],
)


@kinds
@pytest.mark.parametrize("how", ["by name", "from_pretrained", "cpu_offload"])
def test_no_offloaded_weight_is_held_even_where_a_bridge_splits_it(kind, how, tmp_path):
    import accelerate

    own, task = saved(kind, tmp_path), relation()
    whole, episodes = fl.wrap(tmp_path, task, device="cpu"), task.sample(4, seed=0)
    if how == "by name":
        model = fl.wrap(tmp_path, task, device_map=places(own, [".", "_"]))
    else:
        if how == "from_pretrained":
            where = {"device_map": places(own, [".", "_"])}
            own = type(own).from_pretrained(tmp_path, offload_folder=tmp_path / "out", **where)
        else:
            accelerate.cpu_offload(own, execution_device=torch.device("cpu"))
        before = own(tokens := torch.tensor([[1, 2, 3]])).logits
        model = fl.wrap(own, task, tokenizer=make_tokenizer())
    assert not held(model)
    torch.testing.assert_close(model(episodes), whole(episodes))
    with torch.inference_mode():
        torch.testing.assert_close(model(episodes), whole(episodes))
    assert model.fingerprint() == whole.fingerprint()
    with pytest.raises(ValueError, match="offloaded"):
        fl.train(model, task, steps=1)
    if how != "by name":
        assert next(own.parameters()).is_meta
        assert own(tokens).logits.equal(before)


def test_a_backward_pass_keeps_no_offloaded_weight():
    kept, model = [], wrapped(bridge("on disk"))
    shapes = {each.shape for each in bridge("on disk").blocks[1].mlp.parameters()}
    hooks = [(FIRST, lambda value, hook: value.detach().requires_grad_())]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model.run_with_hooks(TASK.sample(1, seed=0), fwd_hooks=hooks).sum().backward()
    is_deferred = [isinstance(each, Deferred) for each in kept if each.shape in shapes]
    assert is_deferred == [False] * 3 + [True] * 3  # the first block is in memory


@kinds
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("free_disk", [0, 2**30], ids=["drawn at each use", "read from a file"])
def test_the_control_holds_no_matrix_and_equals_a_whole_copy(kind, dtype, free_disk, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_disk))
    task, own = relation(), hugging_face_model(kind, pad_token_id=3)  # whose row is set to zero
    model = fl.wrap(own, task, tokenizer=make_tokenizer(), dtype=dtype)
    whole, tokens = model.untrained(7), torch.tensor([[1, 2, 3, 4]])
    monkeypatch.setattr(deferred, "_KEPT", 0)
    monkeypatch.setattr(checks, "_TOO_SMALL_TO_ASK", 0)
    monkeypatch.setattr(checks, "free_memory", lambda device: 1000)
    control, state = untrained_to_read(model, 7), torch.get_rng_state()
    assert held(whole)
    assert not held(control)
    assert control.fingerprint() == whole.fingerprint()
    assert control.model(tokens).equal(whole.model(tokens))
    assert torch.get_rng_state().equal(state)


PEAK = """
import transformers, factorlens as fl
sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 24, "vocab_size": 512}
own = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=8, **sizes))
task = fl.make_task("word_relation", n_context=1)
model = fl.wrap(
    own,
    task,
    to_tokens=lambda episodes: episodes.x.sum(-1) % 256,
    to_predictions=lambda logits: logits[:, -1:, : task.y.width],
    positions={"query": -1},
    sites="blocks.23.hook_resid_post",
)
for controls in (False, ["untrained"]):
    found = fl.probe(model, task, "relation", n_episodes=64, controls=controls)
    print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
print(own.get_memory_footprint(), len(found.controls))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_control_adds_little_to_the_peak_of_memory():
    printed = subprocess.check_output([sys.executable, "-c", PEAK], text=True)
    without, with_it, weights, n_controls = map(int, printed.split())
    assert n_controls == 1
    assert with_it - without < weights / 5


def test_a_function_may_give_a_hugging_face_model_as_the_control():
    build = transformers.AutoModelForCausalLM.from_config
    model = wrapped(letters.FOLDER, untrained=lambda seed: build(letters.load().config))
    assert "untrained" in fl.probe(model, TASK, "relation", n_episodes=64).controls


def test_a_deferred_weight_follows_what_is_done_to_it(monkeypatch):
    def made():
        torch.manual_seed(0)
        weight = torch.empty(4, 6).uniform_().normal_()
        before, shift = weight.T.contiguous(), torch.ones(6)
        weight[1].zero_()
        weight[2:].add_(shift).mul_(2)
        weight[:, :2].uniform_()
        shift += 1
        return before, weight, weight.split(2, 1)[1], torch.rand(2)

    monkeypatch.setattr(deferred, "_KEPT", 0)
    with torch.random.fork_rng(devices=[]):
        expected = made()
        with DeferringMatrices():
            found = made()
    assert [isinstance(each, Deferred) for each in found] == [True, True, True, False]
    assert all(loaded(a).equal(b) for a, b in zip(found, expected, strict=True))
