"""Where an answer's tokens meet the template's, and what guessing among few labels achieves."""

import pytest
import torch
from outsiders import BOS, hugging_face_model, language_model, transformer_lens_version
from plain_language import answers_of, encode
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import factorlens as fl
from factorlens.analysis.engine.contrast import Contrast
from factorlens.analysis.engine.hooks import borrowed
from factorlens.analysis.engine.metrics import Metric
from factorlens.analysis.engine.scorers import WholeAnswers
from factorlens.core.batch import Grades

pytestmark = pytest.mark.slow

LETTERS = "abcdefghijklmnopqrstuvwxyz"
RULES = {
    "plain": lambda x: x + "e",
    "longer": lambda x: x + "e1",
    "asked": lambda x: x + "?",
    "digits": lambda x: str(ord(x)),
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """As in Qwen's tokenizer, "?\\n" is one token, and a space joins a letter but not a digit."""
    merges = [("?", "Ċ"), *(("Ġ", letter) for letter in LETTERS)]
    words = [BOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("model")
    if transformer_lens_version() < 3:
        model = language_model("hooked_transformer", folder, d_vocab=len(words))
    else:
        model = language_model("llama", folder, vocab_size=len(words))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=BOS)
    tokenizer.save_pretrained(folder / "tokenizer")  # TransformerLens 3 loads it again by its path
    model.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "tokenizer")
    return model


def task_of(*names):
    lists = {name: [(x, RULES[name](x)) for x in LETTERS] for name in names}
    return fl.make_task("text_relations", relations=lists, n_context=2, held_out=0)


@pytest.mark.filterwarnings("ignore:.*only a space")
@pytest.mark.parametrize("other", ["digits", "asked"])
def test_a_trace_of_the_answers_takes_their_spaces_and_merged_line_breaks(own, other):
    """At the embedding that is the counterfactual itself, and the template alone is nothing."""
    task = task_of("plain", other)
    model = fl.wrap(own, task, untrained=False)
    found = fl.trace(model, task, "relation", sites="hook_embed", n_episodes=24).to_map()
    assert found.loc["hook_embed", "y"] == pytest.approx(1, abs=1e-4)
    assert found.loc["hook_embed", "no role"] == pytest.approx(0, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*only a space")
def test_the_separator_is_the_colon_even_before_a_lone_space(own):
    task = task_of("plain", "digits")
    model, episodes = fl.wrap(own, task, untrained=False), task.sample(8, seed=0)
    positions = model.prepare(episodes).locate(fl.Site("hook_embed", "separator")).positions
    for prompt, row in zip(model.prompts(episodes), positions, strict=True):
        tokens = torch.tensor(encode(own.tokenizer, prompt))[row]
        assert own.tokenizer.decode(tokens) == BOS + ":\n:\n"


@pytest.mark.parametrize(
    ("template", "other"),
    [(" {x}: {y}\n", "asked"), (" {x}: {y}\n", "longer"), (" {x}: {y}", "longer")],
)
def test_an_answers_probability_takes_in_every_way_to_end_it(own, template, other):
    task, tokenizer = task_of("plain", other), own.tokenizer
    model = fl.wrap(own, task, template=template, untrained=False)
    drawn = task.counterfactuals(12, "relation", seed=0)
    with borrowed(model):
        found = Grades.of(
            Contrast(model, WholeAnswers(task, Metric("iia")), drawn).base.unchanged[:, 0]
        )
    plain = own
    if transformer_lens_version() >= 3:
        plain = hugging_face_model("llama", vocab_size=len(tokenizer))
    starts = ("\n", "\r", BOS) if template.endswith("\n") else ("\n", "\r", BOS, " ")
    ends = [t for t in range(len(tokenizer)) if tokenizer.decode([t]).startswith(starts)]

    def probability(prompt, said, then):
        prompt, said = encode(tokenizer, prompt), encode(tokenizer, said)
        with torch.no_grad():
            output = plain(torch.tensor([prompt + said]))
        probs = getattr(output, "logits", output)[0, len(prompt) - 1 :].double().softmax(-1)
        return float(probs[range(len(said)), said].prod() * probs[-1, then].sum())

    answers = (answers_of(task, each) for each in (drawn.target, drawn.base))
    for row, (prompt, wanted, rival) in enumerate(
        zip(model.prompts(drawn.base), *answers, strict=True)
    ):
        expected = probability(prompt, " " + wanted, ends)
        if wanted.endswith("?"):
            expected += probability(prompt, " " + wanted[0], encode(tokenizer, "?\n"))
        assert float(found.log_prob_ended[row].exp()) == pytest.approx(expected, rel=1e-3, abs=0)
        if wanted == rival:
            of_rival = 0
        elif wanted.startswith(rival):
            of_rival = probability(prompt, " " + rival, ends)
        else:
            last = encode(tokenizer, rival[-1].replace("?", "?\n"))
            of_rival = probability(prompt, " " + rival[:-1], last)
        assert float(found.rival_prob[row]) == pytest.approx(of_rival, rel=1e-3, abs=0)


INPUTS = [x + y for x in LETTERS for y in LETTERS[:16]]


class TwoLabels(fl.Task):
    """A closed set. One input in `rare` has the other label, and the latent swaps the two."""

    labels = ("y", "n")

    def __init__(self, rare):
        self.rare, self.n_context = rare, 4
        self.x, self.y = fl.Categorical(len(INPUTS)), fl.Categorical(2)
        self.latents = {"relation": fl.Categorical(2)}

    def sample_latents(self, batch, draw):
        return {"relation": draw.integers(2, batch)}

    def sample_inputs(self, shape, latents, draw):
        return draw.integers(len(INPUTS), *shape)

    def g(self, x, latents):
        return ((x % self.rare == 0) + latents["relation"][:, None]) % 2

    def texts(self, episodes):
        return [[INPUTS[each] for each in row] for row in episodes.x.tolist()]


def two_lists(rare):
    lists = {
        str(flip): [(x, "yn"[((n % rare == 0) + flip) % 2]) for n, x in enumerate(INPUTS)]
        for flip in range(2)
    }
    return fl.make_task("text_relations", relations=lists, n_context=4, held_out=0)


@pytest.mark.parametrize("knows_inputs", [False, True])
@pytest.mark.parametrize(("make", "rare"), [(TwoLabels, 4), (two_lists, 16)])
def test_repeating_an_examples_label_is_not_doing_an_unbalanced_task(own, make, rare, knows_inputs):
    """The model repeats the first example's label, or else turns it round where that is right."""
    task, tokenizer, seen = make(rare), own.tokenizer, []
    labels, (end,) = encode(tokenizer, "yn"), encode(tokenizer, "\n")

    def note(module, arguments):
        seen[:] = arguments

    def scripted(logits, hook):
        said = torch.full(seen[0].shape, end)
        for row, tokens in zip(said, seen[0], strict=True):
            text = tokenizer.decode(tokens[1:])
            for cue in (n for n in range(7, len(text), 5) if text[n] == ">"):
                kinds = (INPUTS.index(text[n - 2 : n]) % rare == 0 for n in (2, cue))
                row[1 + cue] = labels[("yn".index(text[3]) + knows_inputs * sum(kinds)) % 2]
        return 10 * torch.nn.functional.one_hot(said, logits.shape[-1]).float()

    with own.embed.register_forward_pre_hook(note):
        handle = own.unembed.register_forward_hook(lambda _, __, logits: scripted(logits, None))
        with handle:
            model = fl.wrap(own, task, template="{x}>{y}\n", untrained=False)
            options = {"sites": "blocks.0.hook_resid_post", "steps": 1, "maps": False}
            found = fl.audit(model, task, n_episodes=256, progress=False, **options)
    assert found.evaluation.score > found.evaluation.context_free + 0.1
    assert found.evaluation.controls["guessing"] == pytest.approx(1 - 1 / rare, abs=0.1)
    text = found.verdicts["relation"].text
    assert text.startswith("The model does the task") == knows_inputs, text


@pytest.mark.parametrize(("metric", "chance"), [(None, 1 / 4), ("first_token", 1 / 2)])
def test_a_guess_is_scored_as_the_model_is(own, metric, chance):
    pairs = [(x, ("y1", "y2", "n1", "n2")[n % 4]) for n, x in enumerate(INPUTS)]
    task = fl.make_task("text_relations", relations=pairs, n_context=1, held_out=0)
    model = fl.wrap(own, task, untrained=False)
    found = fl.audit(model, task, metric=metric, n_episodes=512, maps=False, progress=False)
    assert found.evaluation.controls["guessing"] == pytest.approx(chance, abs=0.07)


def test_guessing_stays_a_baseline_if_no_held_out_input_has_the_rare_label(own):
    same = fl.make_task("text_relations", relations=[(x, "y") for x in INPUTS], n_context=4)
    rare = {x for x, _ in same.pairs("relation", "train")[::10]}
    task = same.replace(relations=[(x, "yn"[x in rare]) for x in INPUTS])
    assert {y for _, y in task.pairs("relation", "test")} == {"y"}
    model = fl.wrap(own, task, untrained=False)
    found = fl.audit(model, task, n_episodes=256, maps=False, progress=False)
    assert 0.85 < found.evaluation.controls["guessing"] < 1
