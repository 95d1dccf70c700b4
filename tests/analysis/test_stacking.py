"""A deep, narrow model on a CPU is bound by calls, as a large one is on a GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from outsiders import TEMPLATE, TOKEN_LISTS, language_model, relation, saying_only_words

import factorlens as fl
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.runner import Runner, collect
from factorlens.models.wrapped.model import WrappedModel
from factorlens.models.wrapped.shared_past import Copies, SharedPast
from helpers import noise_like

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    sizes = {"num_hidden_layers": 16, "num_attention_heads": 16, "hidden_size": 64}
    bridge = language_model(
        "llama", tmp_path_factory.mktemp("deep"), num_key_value_heads=4, **sizes
    )
    bridge = saying_only_words(bridge)
    return fl.wrap(
        bridge, fl.make_task("text_relations", relations=TOKEN_LISTS, n_context=10, held_out=0)
    )


@contextmanager
def block_calls(model):
    """On the class, since a hook would count as the user's."""
    kind = type(model.model.blocks[0].original_component)
    with patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as forward:
        yield forward


@contextmanager
def one_site_at_a_time():
    """In whole passes."""
    with (
        patch.object(Runner, "_stacks", lambda self, sites: [[name] for name in sites]),
        patch.object(WrappedModel, "_shortcut", lambda *given: None),
    ):
        yield


def close(first, second, columns):
    ours, theirs = (torch.tensor(each[columns].to_numpy(float)) for each in (first, second))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-3, equal_nan=True)


@pytest.mark.parametrize("metric", [None, "first_token"])
def test_sweeps_call_few_blocks(deep, metric):
    with block_calls(deep) as calls:
        fl.function_vector(deep, deep.task, "first", metric=metric)
    assert calls.call_count <= 800
    with block_calls(deep) as calls:
        fl.patch(deep, deep.task, n_episodes=256, metric=metric, controls=False)
    assert calls.call_count <= 500


def test_stacked_layers_give_what_each_does_alone(deep):
    def sweep():
        return fl.patch(
            deep, deep.task, n_episodes=20, metric="log_prob", controls=False
        ).to_frame()

    stacked = sweep()
    with one_site_at_a_time():
        close(stacked, sweep(), ["score", "low", "high", "validation"])
    assert stacked["score"].nunique() == len(stacked)


def test_stacked_heads_give_what_each_does_alone(tmp_path):
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    task = fl.make_task("text_relations", relations=TOKEN_LISTS, n_context=3, held_out=0)
    model = fl.wrap(language_model("llama", tmp_path, **sizes), task)

    def find():
        return fl.function_vector(model, task, "first", n_episodes=20, metric="log_prob")

    stacked = find()
    with one_site_at_a_time():
        alone = find()
    assert stacked.heads == alone.heads
    close(stacked.to_frame(), alone.to_frame(), ["score", "validation"])
    ours, theirs = (each.head_effects.sort_values(["layer", "head"]) for each in (stacked, alone))
    assert list(ours["effect"]) == pytest.approx(
        list(theirs["effect"]), abs=1e-2 * ours["effect"].abs().max()
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "gpt_neox"])
def test_rows_of_one_episode_get_no_copy_of_its_past(kind, tmp_path):
    model = fl.wrap(language_model(kind, tmp_path), relation(), template=TEMPLATE)
    with (
        patch.object(SharedPast, "_written_out", autospec=True) as copied,
        patch.object(Copies, "times", autospec=True, side_effect=Copies.times) as shared,
    ):
        fl.patch(model, model.task, "zero", position="readout", n_episodes=20, controls=False)
    assert max(call.args[0].most for call in shared.call_args_list) > 2
    assert not copied.called


@pytest.mark.parametrize(
    "use",
    [
        lambda q, k: q @ k.transpose(2, 3),
        lambda q, k: (q @ k.transpose(-1, -2)).softmax(-1) @ k,
        lambda q, k: q.repeat(1, 2, 1, 1) @ k.repeat_interleave(2, dim=1).transpose(2, 3),
        lambda q, k: q[:, :1] @ (2 * k).mT,
        lambda q, k: q[:1] @ k.transpose(2, 3),
        lambda q, k: torch.cat([k[:, :, 1:], k.reshape(5, 2, 6, 3).transpose(1, 1)], 2),
        lambda q, k: torch.nn.functional.scaled_dot_product_attention(q, key=k, value=k),
    ],
)
def test_a_shared_past_acts_as_the_tensor_that_it_stands_for(use):
    episodes, past = torch.tensor([2, 0, 2, 1, 2]), noise_like(torch.empty(3, 2, 4, 3))
    q, new = (noise_like(torch.empty(5, 2, 2, 3), n).requires_grad_() for n in (1, 2))
    shared = SharedPast.of(past, new, Copies.of(episodes, past.device))
    found = [use(q, k) for k in (shared, torch.cat([past[episodes], new], 2))]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), new) for each in found))


@pytest.mark.parametrize(("kind", "is_skipped"), [("llama", True), ("gemma2", False)])
def test_only_the_labels_are_unembedded_unless_the_model_caps_its_logits(
    kind, is_skipped, tmp_path
):
    model = fl.wrap(language_model(kind, tmp_path), relation(), template=TEMPLATE)
    episodes, head = model.task.sample(5, seed=0), type(model.model.unembed)
    with borrowed(model):
        expected = model.predict(episodes)
        with patch.object(head, "forward", autospec=True, side_effect=head.forward) as unembed:
            found = model.prepare(episodes).among_labels().answers(torch.arange(5))
        torch.testing.assert_close(model.predict(episodes), expected)
    torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1))
    assert sum(len(call.args[1]) for call in unembed.call_args_list) == (0 if is_skipped else 5)


def test_a_hook_that_runs_the_model_is_refused_in_later_passes_too(deep):
    episodes, tokens = deep.task.sample(2, seed=0), [torch.ones(2, 43, dtype=torch.long)]

    def run_again(value, hook):
        if tokens:
            deep.model(tokens.pop())

    with borrowed(deep):
        deep.predict(episodes)
        with pytest.raises(RuntimeError, match="during one of its own passes"):
            deep.run_with_hooks(episodes, fwd_hooks=[("blocks.3.hook_resid_post", run_again)])


def test_a_users_function_gets_log_probabilities_of_the_whole_vocabulary(tmp_path):
    model, seen = fl.wrap(language_model("llama", tmp_path), relation(), template=TEMPLATE), []

    def total(predictions, targets):
        seen.append(predictions.logsumexp(-1).max())
        return predictions.logsumexp(-1)

    options = {"n_episodes": 20, "controls": False, "select_by": total}
    fl.patch(model, model.task, **options)
    fl.das(model, model.task, "relation", steps=1, **options)
    assert max(seen) < 0


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_an_mlp_computes_a_shared_prefix_once_unless_it_is_edited_or_mixes_tokens(kind, tmp_path):
    bridge = language_model(kind, tmp_path, hidden_size=256)
    model = fl.wrap(bridge, relation(), template=TEMPLATE, prefix="Say the next form. " * 3)
    episodes, mlp = model.task.sample(6, seed=0), type(bridge.blocks[0].mlp)
    n_tokens, plain = model.to_tokens(episodes).numel(), mlp.forward

    def tokens_computed(forward):
        with (
            torch.no_grad(),
            patch.object(mlp, "forward", autospec=True, side_effect=forward) as seen,
        ):
            with patch("factorlens.models.wrapped.prefixes._LEAST_SHARE", 1):
                expected = model.predict(episodes)
            torch.testing.assert_close(model.predict(episodes), expected, atol=1e-4, rtol=1e-4)
        return seen.call_args.args[1].shape[:2].numel()

    assert tokens_computed(plain) < 0.6 * n_tokens
    assert tokens_computed(lambda self, x: plain(self, x + x.roll(1, 1))) == n_tokens
    with bridge.hooks(
        [("blocks.0.hook_resid_post", lambda value, hook: value + noise_like(value))]
    ):
        assert tokens_computed(plain) == n_tokens


def test_reading_stops_at_the_last_hook_once_a_whole_pass_has_shown_that_it_runs_once(deep):
    episodes, sites = deep.task.sample(2, seed=0), [fl.Site("blocks.2.hook_resid_post")]
    with borrowed(deep), block_calls(deep) as calls:
        torch.testing.assert_close(*(collect(deep, episodes, sites) for _ in range(2)))
    assert calls.call_count == 16 + 3
