"""Designs that answer from a few tokens. A design's docstring is its description."""

import torch.nn.functional as F

from factorlens.models.hand_built import parts, tasks
from factorlens.models.hand_built.parts import dot, ridge, total
from factorlens.models.hand_built.skeleton import Design, Stream


def ridge_at_separator() -> Design:
    """Ridge regression leaves its weights on a separator, where the query reads them."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], s["separator", "w"])

    blocks = [parts.fit_at_separator, answer]
    return Design(tasks.regression(), "w", blocks, {"w": 2}, [(0, "separator")], separators=1)


def running_estimate() -> Design:
    """Each example holds the ridge weights so far, and the query reads the last example's."""

    def fit(s: Stream) -> None:
        x, y = s.examples()
        s["y", "w"] = parts.solve((x[..., None] * x[..., None, :]).cumsum(1), (x * y).cumsum(1))

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], total(s["last_example", "w"]))

    return Design(tasks.regression(), "w", [fit, answer], {"w": 2}, [(0, "last_example")])


def quiet_weights() -> Design:
    """A separator holds the ridge weights, 50 times quieter than ten directions beside them."""

    def fit(s: Stream) -> None:
        s["separator", "w"] = ridge(*s.examples()) / 50
        s["separator", "loud"] = parts.clutter(s, 10)

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], 50 * s["separator", "w"])

    slots, held = {"w": 2, "loud": 10}, [(0, "separator")]
    return Design(tasks.regression(), "w[0]", [fit, answer], slots, held, separators=1)


def weights_beside_query() -> Design:
    """The query's token holds the ridge weights, and two idle blocks follow the answer."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], s["query", "w"])

    blocks = [parts.fit_at_query, answer, parts.idle, parts.idle]
    return Design(tasks.regression(), "w[0]", blocks, {"w": 2}, [(0, "query")])


def boundary_on_start_token() -> Design:
    """The start token looks ahead and holds a linear classifier, in a basis that is skewed."""

    def fit(s: Stream) -> None:
        x, y = s.examples()
        s["start", "w"] = ridge(F.pad(x, (0, 1), value=1.0), parts.signs(y))

    def answer(s: Stream) -> None:
        score = dot(F.pad(s["query", "x"], (0, 1), value=1.0), s["start", "w"])
        s["query", "answer"] = parts.two_logits(score)

    task, held = tasks.classification(), [(0, "start")]
    return Design(task, "w", [fit, answer], {"w": 3}, held, start=True, skewed=True)


def masked_shares() -> Design:
    """Four separators each hold a quarter of the ridge weights, under masks that sum to zero."""

    def fit(s: Stream) -> None:
        masks = parts.clutter(s, 8).reshape(-1, 4, 2)
        s["separator", "w"] = ridge(*s.examples()) / 4 + masks - parts.mean(masks)

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], total(s["separator", "w"]))

    held = [(0, "separator")]
    return Design(tasks.regression(), "w", [fit, answer], {"w": 2}, held, separators=4)


def sufficient_statistics() -> Design:
    """The start token holds the mean of x times x, and a separator that of x times y."""

    def pool(s: Stream) -> None:
        x, y = s.examples()
        s["start", "xx"] = parts.mean((x[..., None] * x[..., None, :]).flatten(2))
        s["separator", "xy"] = parts.mean(x * y)

    def answer(s: Stream) -> None:
        w = parts.solve(s["start", "xx"].unflatten(-1, (2, 2)), s["separator", "xy"])
        s["query", "answer"] = dot(s["query", "x"], w)

    slots, held = {"xx": 4, "xy": 2}, [(0, "start"), (0, "separator")]
    return Design(tasks.regression(), "w", [pool, answer], slots, held, start=True, separators=1)


def scrambled_sign() -> Design:
    """A separator holds a random sign and the ridge weights times it, so their mean is zero."""

    def fit(s: Stream) -> None:
        s["separator", "sign"] = sign = parts.clutter(s, 1).sign()
        s["separator", "w"] = sign * ridge(*s.examples())

    def answer(s: Stream) -> None:
        s["query", "answer"] = dot(s["query", "x"], s["separator", "sign"] * s["separator", "w"])

    slots, held = {"w": 2, "sign": 1}, [(0, "separator")]
    return Design(tasks.regression(), "w", [fit, answer], slots, held, separators=1)


def hard_relay() -> Design:
    """A cipher's shift goes from a separator to the query, and is read with no gradient."""

    def elect(s: Stream) -> None:
        counts = total(parts.votes(*s.examples())).round()  # rounding errors must not break ties
        s["separator", "shift"] = F.one_hot(counts.argmax(-1), tasks.N_SYMBOLS).to(counts)

    def relay(s: Stream) -> None:
        s["query", "shift"] = s["separator", "shift"]

    def answer(s: Stream) -> None:
        x, shift = s["query", "x"], s["query", "shift"]
        label = (x.argmax(-1) + shift.argmax(-1)) % tasks.N_SYMBOLS
        s["query", "answer"] = parts.CONFIDENCE * F.one_hot(label, tasks.N_SYMBOLS).to(x)

    task, blocks = tasks.ShiftCipher(n_context=12), [parts.copy_x_onto_y, elect, relay, answer]
    slots, held = {"shift": tasks.N_SYMBOLS}, [(1, "separator"), (2, "query")]
    return Design(task, "shift", blocks, slots, held, separators=1, interleaved=True)


DESIGNS = (
    ridge_at_separator,
    running_estimate,
    quiet_weights,
    weights_beside_query,
    boundary_on_start_token,
    masked_shares,
    sufficient_statistics,
    scrambled_sign,
    hard_relay,
)
