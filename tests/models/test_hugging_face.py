"""`wrap` on a name, a folder or a Hugging Face model."""

import copy
import json
import re

import letters
import pytest
import torch
import transformers
from outsiders import (
    KINDS,
    hugging_face_model,
    language_model,
    make_tokenizer,
    needs_bridge,
    relation,
    state_of,
    transformer_lens_version,
)
from safetensors.torch import load_file

import factorlens as fl
from factorlens.models.wrapped import hugging_face

TASK = relation()
EPISODES = TASK.sample(4, split="test", seed=0)
FEW = {"n_episodes": 16, "context_lengths": []}
needs_lens_3 = pytest.mark.skipif(transformer_lens_version() < 3, reason="needs a bridge")
kinds = pytest.mark.parametrize(
    "kind",
    [
        kind
        if kind in ("gpt2", "gpt_neox", "llama")
        else pytest.param(kind, marks=pytest.mark.long)
        for kind in KINDS
    ],
)


@needs_lens_3
@kinds
def test_a_folder_and_a_model_give_what_a_bridge_does(kind, tmp_path):
    booted = fl.wrap(language_model(kind, tmp_path), TASK)
    expected, cache = booted.run_with_cache(EPISODES)
    for model in (
        fl.wrap(tmp_path, TASK, device="cpu"),
        fl.wrap(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), TASK),
        fl.wrap(hugging_face_model(kind), TASK, tokenizer=make_tokenizer()),
        fl.wrap(hugging_face_model(kind), TASK, tokenizer=str(tmp_path)),
    ):
        assert model.prompts(EPISODES) == booted.prompts(EPISODES)
        predictions, own = model.run_with_cache(EPISODES)
        torch.testing.assert_close(predictions, expected)
        torch.testing.assert_close(own.cache_dict, cache.cache_dict)
        assert model.fingerprint() == booted.fingerprint()
        assert model.untrained(0).fingerprint() == booted.untrained(0).fingerprint()


def all_about(model, tokenizer, folder):
    model.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):  # its dropout is on
        torch.manual_seed(0)
        said = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    return {
        "modules": [(name, id(each), sorted(vars(each))) for name, each in model.named_modules()],
        "state": state_of(model),
        "weights": {name: each.tolist() for name, each in model.state_dict().items()},
        "saved": {n: each.tolist() for n, each in load_file(folder / "model.safetensors").items()},
        "config": (model.config.to_dict(), model.config._attn_implementation),
        "said": said.tolist(),
        "tokenizer": (repr(tokenizer), copy.deepcopy(tokenizer.init_kwargs), tokenizer("go")),
    }


@needs_lens_3
@kinds
def test_the_users_model_is_left_as_it_was_and_its_weights_are_not_copied(kind, tmp_path):
    own, tokenizer = hugging_face_model(kind).train(), make_tokenizer()
    own.set_attn_implementation("sdpa")
    all_about(own, tokenizer, tmp_path)  # saving and generating leave marks of their own
    before = all_about(own, tokenizer, tmp_path)
    model = fl.wrap(own, TASK, tokenizer=tokenizer)
    fl.das(model, TASK, "relation", steps=1, n_episodes=16, sites="blocks.0.hook_resid_post")
    cast = fl.wrap(own, TASK, tokenizer=tokenizer, dtype="bfloat16")
    assert cast.run_with_cache(EPISODES)[1]["blocks.0.hook_resid_post"].dtype == torch.bfloat16
    assert all_about(own, tokenizer, tmp_path) == before
    held = {each.data_ptr() for module in model.modules() for each in module.parameters(False)}
    assert held >= {each.data_ptr() for each in own.parameters()}


@needs_lens_3
def test_what_was_added_to_a_tokenizer_is_kept():
    tokenizer = transformers.AutoTokenizer.from_pretrained(letters.FOLDER)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    task = letters.task_of("one", "two")
    model = fl.wrap(letters.FOLDER, task, tokenizer=tokenizer, template="chat")
    assert re.fullmatch(r"(\w\|\w\d\|){2}\w\|", model.prompts(task.sample(1, seed=0))[0])


@needs_lens_3
def test_results_name_the_model_and_the_template(tmp_path):
    task = letters.task_of("one", "two")
    model = fl.wrap(letters.FOLDER, task, template=letters.TEMPLATE, prefix="Go.\n")
    fl.evaluate(model, task, **FEW).save(tmp_path / "result")
    expected = {"Model": str(letters.FOLDER), "Template": r"'{x}>{y}\n'", "Prefix": r"'Go.\n'"}
    assert fl.load(tmp_path / "result").origin.items() >= expected.items()
    assert "untrained" in fl.evaluate(model.untrained(0), task, **FEW).origin["Model"]
    nameless = fl.wrap(hugging_face_model("gpt2"), TASK, tokenizer=make_tokenizer())
    assert fl.evaluate(nameless, TASK, **FEW).origin["Model"] == "GPT2LMHeadModel"


@needs_lens_3
@pytest.mark.slow
def test_a_name_is_loaded_at_its_revision_which_the_report_gives(tmp_path, monkeypatch):
    """From a cache that is laid out as the Hub's, with two commits."""
    from huggingface_hub import constants

    repository, commits = tmp_path / "models--someone--tiny", {"main": "a" * 40, "step1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for n_layers, (branch, commit) in enumerate(commits.items(), 1):
        (repository / "refs" / branch).write_text(commit)
        for each in (hugging_face_model("llama", num_hidden_layers=n_layers), make_tokenizer()):
            each.save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    latest, early = fl.wrap("someone/tiny", TASK), fl.wrap("someone/tiny", TASK, revision="step1")
    assert (len(latest.default_sites()), len(early.default_sites())) == (1, 2)
    assert fl.evaluate(latest, TASK, **FEW).origin["Revision"] == commits["main"]
    again = fl.wrap(early.model, TASK, template="{x} - {y}\n")
    fl.audit(again, TASK, n_episodes=128, steps=1, progress=False).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in ("someone/tiny", f"step1, at commit {commits['step1']}", "{x} - {y}"):
        assert text in page


def with_a_hook():
    own = hugging_face_model("llama")
    own.model.norm.register_forward_hook(lambda *_: None)
    return own


def without_a_tokenizer(folder):
    hugging_face_model("gpt2").save_pretrained(folder)
    return folder


def of_no_known_kind(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))
    return folder


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (lambda _: hugging_face_model("gpt2"), {}, "no name.*tokenizer="),
        (without_a_tokenizer, {}, "tokenizer="),
        (of_no_known_kind, {}, "unheard_of"),
        (lambda folder: folder, {}, "not a folder with a config.json"),
        (lambda folder: folder / "missing", {}, "missing is not a folder"),
        (lambda _: letters.FOLDER, {"tokenizer": len}, "must be a Hugging Face tokenizer"),
        (lambda _: letters.FOLDER, {"revision": "main"}, "has no revisions"),
        (lambda _: letters.FOLDER, {"dtype": "int8"}, "quantization_config"),
        (lambda _: letters.FOLDER, {"device": "cpu", "device_map": "auto"}, "not both"),
        (lambda _: letters.load(), {"revision": "main"}, "loaded already"),
        (lambda _: letters.load().model, {}, "has no head"),
        (lambda _: with_a_hook(), {}, "model.norm has a torch hook"),
        (lambda _: letters.boot(), {"dtype": "bfloat16"}, "used as it is"),
    ],
)
def test_bad_input_is_named(given, options, message, tmp_path):
    needs_bridge()
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        fl.wrap(given(tmp_path), TASK, **options)


def test_transformer_lens_2_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(hugging_face, "version", lambda package: "2.18.0")
    with pytest.raises(TypeError, match=r"pip install -U.*HookedTransformer"):
        fl.wrap(letters.FOLDER, TASK)


@needs_lens_3
def test_the_bridge_takes_free_text_as_a_booted_one_does():
    ours, booted = fl.wrap(letters.FOLDER, TASK, device="cpu").model, letters.boot()
    assert ours.to_tokens("a>A\nb>").equal(booted.to_tokens("a>A\nb>"))
    options = {"max_new_tokens": 1, "do_sample": False, "verbose": False}
    assert ours.generate("a>A\nc>C\nb>", **options).endswith("b>B")


@pytest.mark.parametrize("kind", ["gpt_neox", "gpt2"])
@needs_lens_3
def test_new_weights_in_the_users_model_are_followed_whole_or_refused(kind):
    plain, task = hugging_face_model(kind), letters.task_of("one", "long")
    options = {"tokenizer": make_tokenizer(), "template": letters.TEMPLATE}
    model, episodes = fl.wrap(plain, task, **options), task.sample(4, seed=0)
    fl.train(model, task, steps=1, batch_size=2, progress=False)
    model.predict(episodes)
    plain.load_state_dict({name: 1.5 * each for name, each in plain.state_dict().items()})
    if kind == "gpt_neox":
        with pytest.raises(ValueError, match="wrap again"):
            model.predict(episodes)
    else:
        again = fl.wrap(plain, task, **options)
        torch.testing.assert_close(model.predict(episodes), again.predict(episodes))


@pytest.mark.parametrize("metric", ["among_labels", "first_token"])
@needs_lens_3
def test_classes_whose_labels_start_alike_are_not_scored_by_one_token(metric):
    rows = [(f"{word} {n}", word) for word in ("bad", "good") for n in "abcdefghij"]
    task = fl.make_task("text_classification", data=rows, n_context=2, labels=["so bad", "so good"])
    model = fl.wrap(hugging_face_model("llama"), task, tokenizer=make_tokenizer())
    with pytest.raises(ValueError, match="start with the same"):
        fl.evaluate(model, task, metric=metric, n_episodes=16)
