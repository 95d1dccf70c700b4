"""The hand-built learners, after their tasks and shared parts. A docstring describes each."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from factorlens.core.episodes import Episodes
from factorlens.core.randomness import Draw
from factorlens.core.registry import make_task
from factorlens.core.task import Task
from factorlens.core.variables import Categorical, Continuous, Latents
from factorlens.models.hand_built.learner import Design, Stream, Vectors

Pooled = Float[Tensor, "batch 1 d"]
Labels = Int[Tensor, "batch n"]

N_SYMBOLS, N_FEATURES, LABEL_NOISE = 5, 4, 0.1
CONFIDENCE = 4.0  # the logit of a class that a learner is sure of
_PENALTY = 0.01  # the variance of `linear_regression`'s noise
_BANDWIDTH = 0.4


def regression(dim: int = 2, n_context: int = 16, *, bias: bool = False) -> Task:
    return make_task("linear_regression", dim=dim, bias=bias, n_context=n_context)


def classification() -> Task:
    return make_task("linear_classification", temperature=0.1, n_context=24)


class _NoisyLabels(Task):
    """A label alone says nothing of the latent, and a tenth are random, so that none settles it."""

    def sample_outputs(self, x: Tensor, latents: Latents, draw: Draw) -> Labels:
        labels = self.g(x, latents)
        random = draw.integers(self.y.width, labels.shape)
        return random.where(draw.uniform(labels.shape) < LABEL_NOISE, labels)

    def context_free(self, episodes: Episodes) -> Float[Tensor, "batch n_query n_classes"]:
        return torch.zeros(len(episodes), episodes.n_query, self.y.width, device=episodes.device)


class ShiftCipher(_NoisyLabels):
    """y is the symbol x moved `shift` places around a circle of five."""

    def __init__(self, *, n_context: int = 16) -> None:
        self.x = self.y = Categorical(N_SYMBOLS)
        self.latents, self.n_context = {"shift": Categorical(N_SYMBOLS)}, n_context

    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        return {"shift": draw.integers(N_SYMBOLS, batch)}

    def sample_inputs(self, shape: tuple[int, int], latents: Latents, draw: Draw) -> Labels:
        return draw.integers(N_SYMBOLS, shape)

    def g(self, x: Labels, latents: Latents) -> Labels:
        return (x + latents["shift"][:, None]) % N_SYMBOLS


class SignOfFeature(_NoisyLabels):
    """y says whether the component `feature` of a standard normal x is positive."""

    def __init__(self, *, n_context: int = 12) -> None:
        self.x, self.y = Continuous(N_FEATURES), Categorical(2)
        self.latents, self.n_context = {"feature": Categorical(N_FEATURES)}, n_context

    def sample_latents(self, batch: int, draw: Draw) -> Latents:
        return {"feature": draw.integers(N_FEATURES, batch)}

    def sample_inputs(
        self, shape: tuple[int, int], latents: Latents, draw: Draw
    ) -> Float[Tensor, "batch n dim"]:
        return draw.normal(shape, N_FEATURES)

    def g(self, x: Float[Tensor, "batch n dim"], latents: Latents) -> Labels:
        return (x.take_along_dim(latents["feature"][:, None, None], dim=-1)[..., 0] > 0).long()


def dot(first: Vectors, second: Vectors) -> Float[Tensor, "batch pos 1"]:
    return (first * second).sum(-1, keepdim=True)


def total(vectors: Vectors) -> Pooled:
    return vectors.sum(1, keepdim=True)


def mean(vectors: Vectors) -> Pooled:
    """Zero for an empty context."""
    return total(vectors) / max(vectors.shape[1], 1)


def solve(gram: Float[Tensor, "batch pos d d"], moment: Vectors) -> Vectors:
    penalty = _PENALTY * torch.eye(gram.shape[-1]).to(gram)
    # Unlike `solve`, it does not raise where an intervention has made the matrix singular.
    weights: Vectors = torch.linalg.solve_ex(gram + penalty, moment[..., None]).result[..., 0]
    return weights


def ridge(x: Vectors, y: Float[Tensor, "batch pos 1"]) -> Pooled:
    return solve((x.mT @ x)[:, None], y.mT @ x)


def signs(labels: Float[Tensor, "batch pos 2"]) -> Float[Tensor, "batch pos 1"]:
    return labels[..., 1:] - labels[..., :1]


def two_logits(score: Float[Tensor, "batch pos 1"]) -> Float[Tensor, "batch pos 2"]:
    return F.pad(CONFIDENCE * score, (1, 0))


def votes(x: Vectors, y: Vectors) -> Vectors:
    """For one-hot symbols, the one-hot shift that takes x to y."""
    return torch.cat([dot(x.roll(shift, -1), y) for shift in range(N_SYMBOLS)], dim=-1)


def symbol_logits(shares: Vectors) -> Vectors:
    """Ties go to the last symbol. Left to rounding errors, they would follow unread slots."""
    return CONFIDENCE * shares + 1e-3 * torch.arange(N_SYMBOLS).to(shares)


def shifted_logits(x: Vectors, shifts: Vectors) -> Vectors:
    candidates = torch.stack([x.roll(shift, -1) for shift in range(N_SYMBOLS)], dim=-1)
    return symbol_logits((candidates * shifts[:, :, None]).sum(-1))


def clutter(s: Stream, width: int) -> Pooled:
    """Unrelated values of unit variance, which follow the examples' inputs and no latent."""
    x = total(s["x", "x"])
    waves = torch.cat([(x * (1 + index)).sin() for index in range(width)], dim=-1)
    return waves[..., :width] * math.sqrt(2)


def idle(s: Stream) -> None:
    """Passes the stream on."""


def copy_x_onto_y(s: Stream) -> None:
    s["y", "x"] = s["x", "x"]


def fit_at_separator(s: Stream) -> None:
    s["separator", "w"] = ridge(*s.examples())


def fit_at_query(s: Stream) -> None:
    s["query", "w"] = ridge(*s.examples())


def store_votes(s: Stream) -> None:
    s["y", "shift"] = votes(*s.examples())


def answer_by(tokens: str) -> Callable[[Stream], None]:
    """A block that answers with the weights on these tokens, summed if there are several."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], total(s[tokens, "w"]))

    return answer


# Mechanism "summary": the answer is made from a few tokens.


def ridge_at_separator() -> Design:
    """Ridge regression leaves its weights on a separator, where the query reads them."""
    blocks = [fit_at_separator, answer_by("separator")]
    return Design(regression(), "w", blocks, {"w": 2}, [(0, "separator")], separators=1)


def running_estimate() -> Design:
    """Each example holds the ridge weights so far, and the query reads the last example's."""

    def fit(s: Stream) -> None:
        x, y = s.examples()
        s["y", "w"] = solve((x[..., None] * x[..., None, :]).cumsum(1), (x * y).cumsum(1))

    blocks = [fit, answer_by("last_example")]
    return Design(regression(), "w", blocks, {"w": 2}, [(0, "last_example")])


def quiet_weights() -> Design:
    """A separator holds the ridge weights, 50 times quieter than ten directions beside them."""

    def fit(s: Stream) -> None:
        s["separator", "w"] = ridge(*s.examples()) / 50
        s["separator", "loud"] = clutter(s, 10)

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], 50 * s["separator", "w"])

    slots, held = {"w": 2, "loud": 10}, [(0, "separator")]
    return Design(regression(), "w[0]", [fit, answer], slots, held, separators=1)


def weights_beside_query() -> Design:
    """The query's token holds the ridge weights, and two idle blocks follow the answer."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], s["query", "w"])

    blocks = [fit_at_query, answer, idle, idle]
    return Design(regression(), "w[0]", blocks, {"w": 2}, [(0, "query")])


def boundary_on_start_token() -> Design:
    """The start token looks ahead and holds a linear classifier, in a basis that is skewed."""

    def fit(s: Stream) -> None:
        x, y = s.examples()
        s["start", "w"] = ridge(F.pad(x, (0, 1), value=1.0), signs(y))

    def answer(s: Stream) -> None:
        score = dot(F.pad(s["query", "x"], (0, 1), value=1.0), s["start", "w"])
        s["query", "answer"] = two_logits(score)

    task, held = classification(), [(0, "start")]
    return Design(task, "w", [fit, answer], {"w": 3}, held, start=True, skewed=True)


def masked_shares() -> Design:
    """Four separators each hold a quarter of the ridge weights, under masks that sum to zero."""

    def fit(s: Stream) -> None:
        masks = clutter(s, 8).reshape(-1, 4, 2)
        s["separator", "w"] = ridge(*s.examples()) / 4 + masks - mean(masks)

    blocks = [fit, answer_by("separator")]
    return Design(regression(), "w", blocks, {"w": 2}, [(0, "separator")], separators=4)


def sufficient_statistics() -> Design:
    """The start token holds the mean of x times x, and a separator that of x times y."""

    def pool(s: Stream) -> None:
        x, y = s.examples()
        s["start", "xx"] = mean((x[..., None] * x[..., None, :]).flatten(2))
        s["separator", "xy"] = mean(x * y)

    def answer(s: Stream) -> None:
        w = solve(s["start", "xx"].unflatten(-1, (2, 2)), s["separator", "xy"])
        s["query", "answer"] = dot(s["query", "x"], w)

    slots, held = {"xx": 4, "xy": 2}, [(0, "start"), (0, "separator")]
    return Design(regression(), "w", [pool, answer], slots, held, start=True, separators=1)


def scrambled_sign() -> Design:
    """A separator holds a random sign and the ridge weights times it, so their mean is zero."""

    def fit(s: Stream) -> None:
        s["separator", "sign"] = sign = clutter(s, 1).sign()
        s["separator", "w"] = sign * ridge(*s.examples())

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], s["separator", "sign"] * s["separator", "w"])

    slots, held = {"w": 2, "sign": 1}, [(0, "separator")]
    return Design(regression(), "w", [fit, answer], slots, held, separators=1)


def hard_relay() -> Design:
    """A cipher's shift goes from a separator to the query, and is read with no gradient."""

    def elect(s: Stream) -> None:
        counts = total(votes(*s.examples())).round()  # rounding errors must not break ties
        s["separator", "shift"] = F.one_hot(counts.argmax(-1), N_SYMBOLS).to(counts)

    def relay(s: Stream) -> None:
        s["query", "shift"] = s["separator", "shift"]

    def answer(s: Stream) -> None:
        x, shift = s["query", "x"], s["query", "shift"]
        label = (x.argmax(-1) + shift.argmax(-1)) % N_SYMBOLS
        s["query", "answer"] = CONFIDENCE * F.one_hot(label, N_SYMBOLS).to(x)

    task, blocks = ShiftCipher(n_context=12), [copy_x_onto_y, elect, relay, answer]
    slots, held = {"shift": N_SYMBOLS}, [(1, "separator"), (2, "query")]
    return Design(task, "shift", blocks, slots, held, separators=1, interleaved=True)


# Mechanism "evidence": a share from each example is gathered in the block that answers,
# or else the query would hold a summary.


def product_shares() -> Design:
    """Each example holds x times y, and the query takes the mean of those for the weights."""

    def multiply(s: Stream) -> None:
        s["y", "xy"] = s["y", "x"] * s["y", "y"]

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], mean(s["y", "xy"]))

    return Design(regression(n_context=24), "w", [multiply, answer], {"xy": 2}, [(0, "y")])


def shift_votes() -> Design:
    """Each example holds a vote for a cipher's shift, in a model with no `hook_embed`."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = shifted_logits(s["query", "x"], mean(s["y", "shift"]))

    blocks, slots = [store_votes, idle, answer], {"shift": N_SYMBOLS}
    held = [(0, "y"), (1, "y")]
    return Design(ShiftCipher(), "shift", blocks, slots, held, hook_embed=False)


def log_likelihoods() -> Design:
    """Each y token fetches its x and holds each rule's log-likelihood, for the query to sum."""
    log_odds = math.log(2 / LABEL_NOISE - 1)  # a random label is right half of the time

    def weigh(s: Stream) -> None:
        x, y = s.examples()
        s["y", "fit"] = log_odds / 2 * x.sign() * signs(y)

    def answer(s: Stream) -> None:
        posterior = total(s["y", "fit"]).softmax(-1)
        s["query", "answer"] = two_logits(dot(s["query", "x"], posterior))

    blocks, slots = [copy_x_onto_y, weigh, answer], {"fit": N_FEATURES}
    return Design(SignOfFeature(), "feature", blocks, slots, [(1, "y")], interleaved=True)


# Mechanism "examples": the query goes back to the examples.


def _closeness(s: Stream) -> Float[Tensor, "batch n_query n_context"]:
    return -(s["query", "x"][:, :, None] - s["y", "x"][:, None]).square().sum(-1)


def _smooth(s: Stream) -> None:
    s["query", "answer"] = (_closeness(s) / (2 * _BANDWIDTH**2)).softmax(-1) @ s["y", "y"]


def kernel_smoother() -> Design:
    """The query takes a mean of the examples' outputs, weighted by a Gaussian kernel."""
    return Design(regression(n_context=24), "w", [idle, _smooth])


def nearest_neighbour() -> Design:
    """The query copies the label of the nearest example."""

    def answer(s: Stream) -> None:
        # One more example, blank and infinitely far, serves an empty context.
        nearest = F.pad(_closeness(s), (0, 1), value=-math.inf).argmax(-1, keepdim=True)
        labels = F.pad(s["y", "y"], (0, 0, 0, 1))
        s["query", "answer"] = CONFIDENCE * labels.take_along_dim(nearest, dim=1)

    return Design(classification(), "w", [idle, answer])


def induction_head() -> Design:
    """Each y token fetches its x, and the query copies the labels of its own symbol."""

    def answer(s: Stream) -> None:
        attention = (CONFIDENCE * _closeness(s)).softmax(-1)
        s["query", "answer"] = symbol_logits(attention @ s["y", "y"])

    return Design(ShiftCipher(), "shift", [copy_x_onto_y, answer], interleaved=True)


def smoother_with_unread_copy() -> Design:
    """A separator holds ridge weights that nothing reads, and a kernel smoother answers."""
    task = regression(n_context=24)
    return Design(task, "w", [fit_at_separator, _smooth], {"w": 2}, separators=1)


def offset_smoother() -> Design:
    """A kernel smoother, where adding to the labels or to the answer mimics another offset."""
    return Design(regression(1, bias=True), "b", [idle, _smooth, idle])


def offset_smoother_without_embed() -> Design:
    """A kernel smoother whose labels show the offset, with no `hook_embed` to compare with."""
    return replace(offset_smoother(), hook_embed=False)


# Mechanism "ignored": the answer does not follow the latent.


def guess_with_unread_copy() -> Design:
    """The query's token holds ridge weights that nothing reads, and answers from its x alone."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = s["query", "x"][..., :1] / 4

    return Design(regression(), "w", [fit_at_query, answer], {"w": 2})


def other_weight_only() -> Design:
    """A separator holds all three ridge weights, and the answer leaves out the first."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"][..., 1:], s["separator", "w"][..., 1:])

    blocks = [fit_at_separator, answer]
    return Design(regression(3), "w[0]", blocks, {"w": 3}, separators=1)


def unread_votes() -> Design:
    """Each example holds a vote for a cipher's shift, and the answer reads only their inputs."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = shifted_logits(s["query", "x"], mean(s["x", "x"]))

    return Design(ShiftCipher(), "shift", [store_votes, answer], {"shift": N_SYMBOLS})


BY_MECHANISM = {
    "summary": (
        ridge_at_separator,
        running_estimate,
        quiet_weights,
        weights_beside_query,
        boundary_on_start_token,
        masked_shares,
        sufficient_statistics,
        scrambled_sign,
        hard_relay,
    ),
    "evidence": (product_shares, shift_votes, log_likelihoods),
    "examples": (
        kernel_smoother,
        nearest_neighbour,
        induction_head,
        smoother_with_unread_copy,
        offset_smoother,
        offset_smoother_without_embed,
    ),
    "ignored": (guess_with_unread_copy, other_weight_only, unread_votes),
}
