"""Context lengths, which are a number or a range."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from factorlens.core.checks import check_count, listed

ContextLength = int | range | Sequence[int]
Curriculum = Callable[[int], ContextLength]

MOST_EXAMPLES = 2**15  # of each kind in an episode; attention costs their square
_MOST_LENGTHS = 2**12


class LengthRange(NamedTuple):
    """Both ends are included."""

    shortest: int
    longest: int

    @property
    def middle(self) -> int:
        return (self.shortest + self.longest) // 2

    def pick(self, random_number: int) -> int:
        return self.shortest + random_number % (self.longest - self.shortest + 1)


def length_range(n_context: ContextLength) -> LengthRange:
    if isinstance(n_context, range):
        if n_context.step != 1:
            raise ValueError(f"n_context must be a range with step 1, got {n_context}.")
        n_context = (n_context.start, n_context.stop - 1)
    if isinstance(n_context, str) or not isinstance(n_context, Sequence):
        length = check_count("n_context", n_context, at_least=0, at_most=MOST_EXAMPLES)
        return LengthRange(length, length)
    ends = [check_count("n_context", end, at_least=0, at_most=MOST_EXAMPLES) for end in n_context]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(
            f"n_context must be a number or a (shortest, longest) pair, got {n_context!r}."
        )
    return LengthRange(*ends)


def curve_lengths(given: Iterable[int] | None, n_context: ContextLength) -> set[int]:
    """A user's `context_lengths`. By default, the longest context and powers of two below it."""
    if given is None:
        longest = length_range(n_context).longest
        return {longest, *(2**power for power in range(longest.bit_length()))}
    return {
        check_count("A context length", each, at_least=0, at_most=MOST_EXAMPLES)
        for each in listed("context_lengths", given, at_most=_MOST_LENGTHS)
    }
