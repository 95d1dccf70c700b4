"""Write docs/hooks.md, by running every kind of model and measuring its activations.

python scripts/list_hooks.py
"""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import factorlens as fl
from factorlens.core.batch import NoSuchRoleError
from factorlens.models.catalog import KINDS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "hooks.md"
INTRODUCTION = """\
<!-- Written by scripts/list_hooks.py. -->
# Hooks

Every hook of every [kind of model](models.md), measured on a running one. Shapes leave out the
first axis, the batch. An episode has `n` context examples and `q` queries, `N` stands for a layer,
and the other sizes are fields of `model.cfg`. A [site](models.md#sites) can name any of the hook's
roles, and a bare hook name means the first.

`hook_normalized` comes before the norm's scale and bias. A hook on `hook_result` always runs, but a
full cache includes it only after `model.set_use_attn_result(True)`.
"""
ROLES = ("query", "readout", "x", "y")

# No two sizes are equal, so that a size tells which field it is.
N_CONTEXT, N_QUERY, LATENT_WIDTH = 6, 2, 7
SIZES = {"n_layers": 2, "d_model": 20, "n_heads": 4, "d_head": 5, "d_mlp": 24, "d_predictor": 28}


def example(kind: str) -> fl.HookedModel:
    if kind == "constructed":
        task = fl.make_task("hidden_factor", factor_sizes=(3, 4), items="one_hot", held_out=0.5)
        return fl.make_model(kind, task)
    task = fl.make_task("linear_regression", dim=LATENT_WIDTH - (kind == "planted"))
    if kind == "next_token":
        task = fl.make_task("mess3")
    if kind == "planted":
        return fl.make_model(kind, task)
    fields = KINDS[kind]._config_class.field_names()
    return fl.make_model(kind, task, **{name: SIZES[name] for name in SIZES if name in fields})


def shapes(model: fl.HookedModel, n_context: int, n_query: int) -> dict[str, tuple[int, ...]]:
    found = {}

    def record(activation, hook):
        found[hook.name] = tuple(activation.shape[1:])

    episodes = model.task.sample(3, n_context=n_context, n_query=n_query, seed=0)
    model.run_with_hooks(episodes, fwd_hooks=[(name, record) for name in model.hook_dict])
    return found


def axis_name(model: fl.HookedModel, size: int, per_example: int, per_query: int) -> str:
    if per_example or per_query:
        rest = size - per_example * N_CONTEXT - per_query * N_QUERY
        terms = [f"{per_example}n", f"{per_query}q", str(rest)]
        return " + ".join(re.sub(r"^1(?=[nq])", "", term) for term in terms if term[0] != "0")
    fields = [name for name in SIZES if name != "n_layers" and vars(model.cfg).get(name) == size]
    (name,) = fields or [{1: "1", LATENT_WIDTH: "the latents' width"}[size]]
    return name


def roles(model: fl.HookedModel, hook: str) -> list[str]:
    episodes = model.task.sample(1, n_context=N_CONTEXT, n_query=N_QUERY, seed=0)
    found = []
    for role in (None, *ROLES):
        with suppress(NoSuchRoleError):
            found.append(str(model.locate(fl.Site(hook, role), episodes).site.position))
    return list(dict.fromkeys(found))


def section(kind: str) -> str:
    model = example(kind)
    usual, longer = shapes(model, N_CONTEXT, N_QUERY), shapes(model, N_CONTEXT + 1, N_QUERY)
    more_queries = shapes(model, N_CONTEXT, N_QUERY + 1)
    rows: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for hook, shape in usual.items():
        sizes = zip(shape, longer[hook], more_queries[hook], strict=True)
        axes = ", ".join(axis_name(model, size, a - size, b - size) for size, a, b in sizes)
        rows[axes, ", ".join(roles(model, hook))][re.sub(r"\.\d+\.", ".N.", hook)] = None
    lines = [
        f"| {', '.join(f'`{hook}`' for hook in hooks)} | `[{axes}]` | {tokens} |\n"
        for (axes, tokens), hooks in rows.items()
    ]
    return f"\n## `{kind}`\n\n| Hooks | Shape | Roles |\n|---|---|---|\n{''.join(lines)}"


def page() -> str:
    return INTRODUCTION + "".join(section(kind) for kind in KINDS)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
