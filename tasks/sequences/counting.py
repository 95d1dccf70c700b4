"""Ways to predict the next token by counting. Several queries continue each other."""

from collections.abc import Mapping

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import factorlens as fl

Variables = Mapping[str, Tensor]
Symbols = Int[Tensor, "batch n_query"]
Logits = Float[Tensor, "batch n_query n_tokens"]


def unigram(n_tokens: int, pseudocount: float) -> fl.Algorithm:
    """The variable `counts` says how often each token came before the query."""
    token = fl.Categorical(n_tokens)

    def answer(variables: Variables, x_query: Symbols, pseudocount: float) -> Logits:
        counts = variables["counts"][:, None] + token.encode(x_query).cumsum(1)
        return (counts + pseudocount).log()

    return fl.Algorithm(
        "unigram",
        summarise=lambda episodes: {"counts": token.encode(episodes.x_context).sum(1)},
        answer=answer,
        settings={"pseudocount": pseudocount},
    )


def bigram(n_tokens: int, pseudocount: float) -> fl.Algorithm:
    """The variable `counts[from, to]` says how often one token followed another."""
    token = fl.Categorical(n_tokens)

    def summarise(episodes: fl.Episodes) -> Variables:
        return {"counts": token.encode(episodes.x_context).mT @ token.encode(episodes.y_context)}

    def answer(variables: Variables, x_query: Symbols, pseudocount: float) -> Logits:
        queries = token.encode(x_query)
        successors = F.pad(queries[:, 1:], (0, 0, 0, 1))
        among_queries = (queries @ queries.mT).tril(-1) @ successors
        return (queries @ variables["counts"] + among_queries + pseudocount).log()

    settings = {"pseudocount": pseudocount}
    return fl.Algorithm("bigram", summarise=summarise, answer=answer, settings=settings)
