"""What real tokenizers, chat templates and checkpoints do, on tiny models that do the same."""

import copy

import pytest
import torch
from outsiders import (
    BOS,
    bridge_to,
    hugging_face_model,
    language_model,
    make_tokenizer,
    needs_bridge,
    relation,
    transformer_lens_version,
)
from plain_language import encode
from tokenizers import processors

import factorlens as fl
from factorlens.analysis.residual_parts import head_outputs
from factorlens.models.wrapped.spelling import Spelling
from factorlens.models.wrapped.template import Template

INPUTS = ["go", "be", "understand", "quiz", "zigzag", "hop"]
QUICK = {"n_episodes": 16, "controls": False}
TURN = "<turn>"
SYSTEM = "Be brief."
SPACED = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}|"
    "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
)
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}assistant:"
THINKS = TURNS + "{% if enable_thinking is false %}(){% endif %}"
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}|{% endfor %}assistant:"
)
SKIPS_SYSTEM = TURNS.replace("in messages", "in messages if m.role != 'system'")
REFUSES_SYSTEM = "{{ raise_exception('No') if messages[0].role == 'system' else '' }}" + TURNS

needs_lens_4 = pytest.mark.skipif(transformer_lens_version() < 4, reason="Needs TransformerLens 4")


def answering(*answers):
    pairs = [(x, answers[n % len(answers)]) for n, x in enumerate(INPUTS)]
    return fl.make_task("text_relations", relations=pairs, n_context=2, held_out=0)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    own = language_model("llama", tmp_path_factory.mktemp("model"), vocab_size=320)
    return own, own.tokenizer


@pytest.fixture
def own(loaded):
    own, tokenizer = loaded
    own.tokenizer, own.cfg.default_prepend_bos = copy.deepcopy(tokenizer), True
    own.original_model.generation_config.eos_token_id = 0
    return own


def accuracy_of_script(own, successors, answer, **options):
    """The model says each token's successor."""
    task, follows = answering(answer), torch.zeros(320, dtype=torch.long)
    for token, successor in successors.items():
        follows[encode(own.tokenizer, token)] = torch.tensor(encode(own.tokenizer, successor))
    seen = []

    def keep(module, arguments):
        seen[:] = arguments

    def say(logits, hook):
        return torch.nn.functional.one_hot(follows[seen[0]], 320).float()

    with own.embed.register_forward_pre_hook(keep), own.hooks([("unembed.hook_out", say)]):
        model = fl.wrap(own, task, **options)
        return fl.evaluate(model, task, context_lengths=[], **QUICK).score


def test_an_answer_ends_at_any_of_the_models_stop_tokens(own):
    own.tokenizer.add_tokens([TURN], special_tokens=True)
    script = {">": "Y", "Y": TURN, TURN: "e", "e": "\n"}
    assert accuracy_of_script(own, script, "Y", template="{x}>{y}\n") == 0
    own.original_model.generation_config.eos_token_id = [0, *encode(own.tokenizer, TURN)]
    assert accuracy_of_script(own, script, "Y", template="{x}>{y}\n") == 1
    assert accuracy_of_script(own, script, "Ye", template="{x}>{y}\n") == 0


def test_a_chat_answer_follows_the_empty_thought_and_ends_with_its_turn(own):
    own.tokenizer.add_tokens([TURN], special_tokens=True)
    own.tokenizer.chat_template = THINKS
    script = {":": "(", "(": "e", ")": "Y", "Y": TURN, TURN: "e"}
    assert accuracy_of_script(own, script, "Y", template="chat") == 1
    assert accuracy_of_script(own, {**script, "Y": "e"}, "Y", template="chat") == 0


@pytest.mark.parametrize(
    ("template", "labels", "said", "is_right"),
    [
        ("{x}={y}. ", ["3"], "3.5", False),
        ("{x}={y}. ", ["3"], "3. go", True),
        ("{x}={y}. ", ["3"], "3.", True),
        ("{x}={y}. ", ["3.5", "3"], "3.5. go", True),
        ("{x}={y}, ", ["3"], "3,000", False),
        ("{x}={y}.\n", ["U"], "U.S.\n", False),
        ("{x}={y}.\n", ["St"], "St. Louis.\n", False),
        ("{x}={y}.\n", ["U.S"], "U.S. \ngo", True),
        ("{x}={y},", ["3"], "3,000,go=4", False),
        ("{x}={y},", ["3"], "3,000", False),
        ("{x}={y},", ["3"], "3,12=4", True),
        ("{x}={y}.", ["U"], "U.S.go=", False),
        ("{x}={y}.", ["U"], "U.", True),
        ("x={x} y={y},", ["3"], "3,000", False),
        ("x={x} y={y},", ["3"], "3,x=go", True),
        ("{x}={y} and ", ["s"], "sand go", False),
        ("{x}={y} and ", ["s"], "s android", False),
        ("{x}={y} and ", ["s"], "s and go", True),
        ("{x}={y}\t", ["3"], "3\tgo", True),
        ("{x}={y}\t", ["3"], "3 go", False),
        ("{x}={y};;", ["3"], "3;5", False),
        ("{x}={y}, ", ["Paris", "Paris, Texas"], "Paris, Texas, go", False),
        ("{x}={y}, ", ["Paris", "Paris, Texas"], "Paris, Tea=", True),
        ("{x}={y}, ", ["Paris, Texas", "Paris"], "Paris, Texas, go", True),
        ("{x}={y}\n", [" went "], " went\n", True),
        ("{x}={y}\n", [" went"], " wen\n", False),
    ],
)
def test_an_answer_ends_only_where_the_template_would_end_it(template, labels, said, is_right):
    tokenizer = make_tokenizer()
    spelling = Spelling(Template.of(template, "", tokenizer), labels, tokenizer, "go")
    tokens = encode(tokenizer, said + BOS)
    verdicts = (spelling.is_right(0, tokens[: n + 1]) for n in range(len(tokens)))
    assert next(each for each in verdicts if each is not None) is is_right


@pytest.mark.parametrize(
    ("label", "template"), [(" went", " {x}:{y}\n"), (" went", None), ("went ", None)]
)
def test_a_space_in_a_label_is_the_templates_space(own, label, template):
    task, spaced = answering("went"), answering("went")
    spaced.labels = [label]
    episodes, model = task.sample(2, seed=0), fl.wrap(own, spaced, template=template)
    assert model.prompts(episodes) == fl.wrap(own, task).prompts(episodes)
    assert torch.equal(model(episodes), fl.wrap(own, task)(episodes))


@pytest.mark.parametrize("chat", [SPACED, THINKS, SYSTEM_LAST, SKIPS_SYSTEM, REFUSES_SYSTEM])
@pytest.mark.parametrize("system", ["", SYSTEM])
@pytest.mark.parametrize("n_context", [0, 2])
def test_a_chat_is_the_tokenizers_own_with_the_instruction(own, chat, system, n_context):
    own.tokenizer.chat_template, task = chat, answering("went", "knew")
    episodes = task.sample(1, n_context=n_context, seed=0)
    pairs = zip(task.texts(episodes)[0], episodes.y[0], strict=True)
    said = [text for x, y in pairs for text in (x, task.labels[y])][:-1]
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(said)]
    if system and chat in (SKIPS_SYSTEM, REFUSES_SYSTEM):
        turns[0]["content"] = f"{system}\n\n{said[0]}"
    elif system:
        turns.insert(0, {"role": "system", "content": system})
    expected = own.tokenizer.apply_chat_template(turns, tokenize=False, enable_thinking=False)
    assert fl.wrap(own, task, template="chat", prefix=system).prompts(episodes) == [expected]
    assert system in expected


def test_a_chat_has_the_same_date_every_day(own):
    own.tokenizer.chat_template, task = "{{ strftime_now('%d %b %Y') }}" + TURNS, answering("went")
    assert fl.wrap(own, task, template="chat").prompts(task.sample(1))[0].startswith("26 Jul 2024")


@pytest.mark.parametrize(
    ("chat", "cause"),
    [(TURNS + "(", "think first"), ("{% set f = '%d' %}{{ strftime_now(f) }}" + TURNS, "the time")],
)
def test_a_chat_that_must_think_or_tell_the_time_is_refused(own, chat, cause):
    own.tokenizer.chat_template = chat
    with pytest.raises(ValueError, match=cause):
        fl.wrap(own, answering("went"), template="chat")


@pytest.mark.parametrize("prefix", ["", "<a><b>"])
def test_a_prompt_opens_once_with_the_tokenizers_own_tokens(own, prefix):
    tokenizer, task = own.tokenizer, answering("went")
    tokenizer.add_tokens(["<a>", "<b>"], special_tokens=True)
    special = [(name, tokenizer.convert_tokens_to_ids(name)) for name in ("<a>", "<b>", BOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"<a> <b> $A {BOS}", special_tokens=special
    )
    episodes = task.sample(1, n_context=0)
    (prompt,) = fl.wrap(own, task, prefix=prefix).prompts(episodes)
    assert prompt == f"<a><b> {task.texts(episodes)[0][0]}:"


def test_a_pad_token_that_the_model_lacks_changes_nothing(tmp_path):
    own, task = language_model("gpt2", tmp_path), relation()
    episodes = task.sample(6, seed=0)
    before = fl.wrap(own, task)(episodes)
    own.tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert own.tokenizer.pad_token_id == own.cfg.d_vocab
    assert torch.equal(fl.wrap(own, task)(episodes), before)


@needs_lens_4
@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [["model.layers.1"], ["model.embed_tokens", "lm_head"]])
def test_offloaded_weights_give_the_same_results_and_stay_trainable(tmp_path, on_disk):
    whole, task = language_model("llama", tmp_path), relation()
    parts = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    places = {part: "disk" if part in on_disk else "cpu" for part in [*parts, "model.rotary_emb"]}
    offloaded = needs_bridge().boot_transformers(
        str(tmp_path), device_map=places, offload_folder=str(tmp_path / "offloaded")
    )
    assert any(each.is_meta for each in offloaded.parameters())
    models = [fl.wrap(each, task, untrained=False) for each in (whole, offloaded)]
    first, second = (fl.function_vector(each, task, 1, **QUICK) for each in models)
    torch.testing.assert_close(first.vector, second.vector)
    first, second = (fl.das(each, task, "relation", steps=2, **QUICK) for each in models)
    assert first.score == pytest.approx(second.score)
    assert models[0].fingerprint() == models[1].fingerprint()
    assert all(each.requires_grad for each in offloaded.parameters())


@needs_lens_4
def test_attention_is_ablated_where_a_bridge_scales_it(tmp_path):
    options = {"intermediate_size": 32, "num_key_value_heads": 1, "residual_multiplier": 0.3}
    plain, task = hugging_face_model("granite", **options), relation()
    model, episodes = fl.wrap(bridge_to(plain, tmp_path / "whole"), task), task.sample(4, seed=0)
    for layer in plain.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    expected = fl.wrap(bridge_to(plain, tmp_path / "without"), task)(episodes)
    assert not torch.allclose(model(episodes), expected, atol=1e-3)
    with model.ablate_attention():
        torch.testing.assert_close(model(episodes), expected)


@needs_lens_4
def test_attention_is_not_ablated_where_something_else_mixes_tokens(tmp_path):
    sizes = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    own = language_model("falcon_h1", tmp_path, mamba_d_ssm=32, mamba_n_heads=4, **sizes)
    with (
        pytest.raises(ValueError, match="beside attention"),
        fl.wrap(own, relation()).ablate_attention(),
    ):
        pass


@needs_lens_4
@pytest.mark.parametrize("size", [1, 1e-3])  # at which the norm's epsilon counts
def test_heads_write_through_a_norm_that_shows_no_scale(tmp_path, size):
    sizes = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8, "global_head_dim": 8}
    inputs = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 4}
    kinds = ["sliding_attention", "full_attention"]
    plain = hugging_face_model("gemma4_text", layer_types=kinds, **sizes, **inputs)
    layer, task = plain.model.layers[1], relation()
    layer.self_attn.o_proj.weight.data *= size
    model, episodes = fl.wrap(bridge_to(plain, tmp_path), task), task.sample(1, seed=0)
    seen, norm = [], layer.post_attention_layernorm
    with torch.no_grad():
        with norm.register_forward_pre_hook(lambda module, given: seen.append(given[0][0, -1])):
            plain(model.to_tokens(episodes))
        z, head = torch.linspace(-1, 1, 8), fl.Site("blocks.1.attn.hook_z", head=1)
        written = layer.self_attn.o_proj.weight[:, 8:] @ z
        expected = norm.weight * written / (seen[0].square().mean() + norm.eps).sqrt()
        found = head_outputs(model, episodes, {head: z})[head]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@needs_lens_4
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "llama"])
def test_a_function_vector_survives_processing_or_is_refused(tmp_path, kind):
    def vector(**processing):
        own, task = language_model(kind, tmp_path), relation()
        if processing:
            own.enable_compatibility_mode(disable_warnings=True, **processing)
        found = fl.function_vector(fl.wrap(own, task), task, 1, n_heads=2, **QUICK).vector
        return found - found.mean()

    has_biases = kind != "llama"
    torch.testing.assert_close(
        vector(fold_value_biases=not has_biases), vector(), atol=1e-3, rtol=1e-3
    )
    if has_biases:
        with pytest.raises(ValueError, match="fold_value_biases=False"):
            vector(fold_value_biases=True)
