"""Designs that gather a share from each example. A design's docstring is its description."""

import math

from factorlens.models.hand_built import parts, tasks
from factorlens.models.hand_built.skeleton import Design, Stream

# Each design gathers and answers in one block, or else the query would hold a summary.


def product_shares() -> Design:
    """Each example holds x times y, and the query takes the mean of those for the weights."""

    def multiply(s: Stream) -> None:
        s["y", "xy"] = s["y", "x"] * s["y", "y"]

    def answer(s: Stream) -> None:
        s["query", "answer"] = parts.dot(s["query", "x"], parts.mean(s["y", "xy"]))

    return Design(tasks.regression(n_context=24), "w", [multiply, answer], {"xy": 2}, [(0, "y")])


def shift_votes() -> Design:
    """Each example holds a vote for a cipher's shift, in a model with no `hook_embed`."""

    def answer(s: Stream) -> None:
        s["query", "answer"] = parts.shifted_logits(s["query", "x"], parts.mean(s["y", "shift"]))

    blocks, slots = [parts.store_votes, parts.idle, answer], {"shift": tasks.N_SYMBOLS}
    held = [(0, "y"), (1, "y")]
    return Design(tasks.ShiftCipher(), "shift", blocks, slots, held, hook_embed=False)


def log_likelihoods() -> Design:
    """Each y token fetches its x and holds each rule's log-likelihood, for the query to sum."""
    log_odds = math.log(2 / tasks.LABEL_NOISE - 1)  # a random label is right half of the time

    def weigh(s: Stream) -> None:
        x, y = s.examples()
        s["y", "fit"] = log_odds / 2 * x.sign() * parts.signs(y)

    def answer(s: Stream) -> None:
        posterior = parts.total(s["y", "fit"]).softmax(-1)
        s["query", "answer"] = parts.two_logits(parts.dot(s["query", "x"], posterior))

    blocks, slots = [parts.copy_x_onto_y, weigh, answer], {"fit": tasks.N_FEATURES}
    return Design(tasks.SignOfFeature(), "feature", blocks, slots, [(1, "y")], interleaved=True)


DESIGNS = (product_shares, shift_votes, log_likelihoods)
