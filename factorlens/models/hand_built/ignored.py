"""Designs whose answers do not follow the latent. A design's docstring is its description."""

from factorlens.models.hand_built import parts, tasks
from factorlens.models.hand_built.skeleton import Design, Stream


def guess_with_unread_copy() -> Design:
    """The query's token holds ridge weights that nothing reads, and answers from its x alone."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = s["query", "x"][..., :1] / 4

    return Design(tasks.regression(), "w", [parts.fit_at_query, answer], {"w": 2})


def other_weight_only() -> Design:
    """A separator holds all three ridge weights, and the answer leaves out the first."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = parts.dot(s["query", "x"][..., 1:], s["separator", "w"][..., 1:])

    blocks = [parts.fit_at_separator, answer]
    return Design(tasks.regression(3), "w[0]", blocks, {"w": 3}, separators=1)


def unread_votes() -> Design:
    """Each example holds a vote for a cipher's shift, and the answer reads only their inputs."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = parts.shifted_logits(s["query", "x"], parts.mean(s["x", "x"]))

    return Design(
        tasks.ShiftCipher(), "shift", [parts.store_votes, answer], {"shift": tasks.N_SYMBOLS}
    )


DESIGNS = (guess_with_unread_copy, other_weight_only, unread_votes)
