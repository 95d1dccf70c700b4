"""From the cells' labels to the genes that they name, and to numbered conditions."""

import hashlib
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Int

from factorlens.core.migrations import OLD_FAMILIES, Rules, first_targets

from .._support.spelling import outline, plain

Targets = tuple[str, ...] | None
"""The control has none, and a cell with no label has `None`."""

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "none", "null"})

_CONTROLS = r"(neg(ative)?[-_ ]?)?(ctrl|control)|ntc|non[-_ ]?target(ing)?([-_ ]control)?"
_JOINTS = re.compile(r"[+,|;&]")
# Names may hold these too, so they join a pair only where other labels show it.
_WEAK_JOINTS = ("_+", " (?i:and|x|\u00d7) ", " ?/ ?", " ?: ?", " ?- ?", " ", r"\.")
# In the CRISPRi libraries, a guide's strand and position follow its gene: A_+_1234.23-P1P2.
_GUIDE_PLACE = re.compile(r"_[-+]_\d+(\.\d+)?(-(P1P2|P1|P2|all|ENST[\d.]+(,ENST[\d.]+)*))?")
_GUIDE = r"(?i:(?:sg|g|cr|sh|si)rna|guide|sg|g)"
_GUIDE_MARKS = (
    (r"^(?:sgRNA[-_. ]?|sg[-_]|sg(?=[A-Z]))(.+?)(?:[-_.#]\d)?$", r"\1"),  # sgA_1
    (rf"[-_.:#/ (]+{_GUIDE}[-_.# ]?\d+\)?(?![^\W_])|[-_.](?:sgRNA|gRNA|sg|g)[A-Z]$", ""),  # A_g1
)
# sg1_A may be a guide or a pair, and STAT1g1 a guide or a gene.
_UNCLEAR_GUIDE = re.compile(
    rf"^{_GUIDE}\d+[-_. ](?!{_GUIDE}\d+$)(?=[^\W\d])"
    r"|^([A-Z][A-Z\d-]*)(?<!-)(?:sgRNA|gRNA|guide|sg|g)\d+$"
)
# A number, a letter, a replicate, a plasmid or a spacer: it may count guides, or be part of a name.
_TAG = r"(\d+|[a-z]|(?i:rep|r|v|p)\d+|P1P2|p[A-Z]{2}\d+|[ACGT]{15,})\)?(?![^\W_])"
_RELABEL = (
    "Say which genes such labels mean with relabel=, a dict or a function from a label to a name "
    "such as 'A' or 'A+B'. A label that it maps to itself is a gene of its own."
)


def read_targets(
    labels: Collection[str],
    control: str | None,
    relabel: Mapping[str, str],
    genes: Iterable[str],
    rules: Rules,
) -> dict[str, Targets]:
    """`genes` are the measured ones, whose names are never taken apart."""
    if rules is Rules.FIRST:
        return first_targets(labels, control)
    given = {plain(label).casefold(): plain(new) for label, new in relabel.items()}
    if unused := given.keys() - {plain(label).casefold() for label in labels}:
        raise ValueError(f"relabel names {min(unused)!r}, but no cell has that label.")
    texts = {label: given.get(plain(label).casefold(), plain(label)) for label in labels}
    texts = {label: _GUIDE_PLACE.sub("", text) for label, text in texts.items()}
    settled = (name for new in given.values() for name in new.split("+"))
    whole = {name.strip().casefold() for name in (*genes, *settled)}
    named = None if control is None else plain(control).casefold()
    controls = _control_pattern(named)
    written = {name.strip().casefold() for text in texts.values() for name in _JOINTS.split(text)}
    written = {name for name in written if not controls.search(name)}

    def bare(name: str) -> str:
        """Without guides' numbers and controls."""
        if controls.fullmatch(name):
            return ""
        first, *others = re.split("[-_.:/ ]+", name.casefold())
        is_pair = others and written >= {first, *others}  # G1_G2, where G2 is a gene
        if is_pair or name.casefold() in whole:
            return name
        if rules is Rules.NEW and _UNCLEAR_GUIDE.search(name):
            raise ValueError(f"{name!r} may or may not be a guide for another gene. {_RELABEL}")
        for mark, rest in ((_UNCLEAR_GUIDE.pattern, r"\1"), *_GUIDE_MARKS):
            name = re.sub(mark, rest, name)
        name, n_controls = controls.subn("", name)
        return name.strip("-_.:/ ") if n_controls else name

    parts = {}
    for label, text in texts.items():
        names = [] if text.casefold() == named else [bare(n.strip()) for n in _JOINTS.split(text)]
        parts[label] = [name for name in names if name.casefold() not in MISSING]
    alone = {name.casefold() for names in parts.values() for name in names}
    # An underscore joins any two names where nothing else joins a pair.
    by_underscore = not any(_JOINTS.search(text) for text in texts.values())
    targets: dict[str, Targets] = {}
    for label, names in parts.items():
        pieces = ([n] if n.casefold() in whole else _split(n, alone, by_underscore) for n in names)
        is_missing = texts[label].casefold() in MISSING - {named}
        targets[label] = None if is_missing else tuple(itertools.chain(*pieces))
    if rules is Rules.SAVED:
        found = (name.casefold() for names in targets.values() for name in names or ())
        whole |= set(filter(OLD_FAMILIES.fullmatch, found))
    _refuse_doubtful(targets, whole)
    of_controls = (texts[label].casefold() for label in labels if targets[label] == ())
    if named is not None and not any(named in text for text in of_controls):
        raise ValueError(f"No cell is labelled {control!r}. Labels include {sorted(labels)[:8]}.")
    return targets


def _control_pattern(named: str | None) -> re.Pattern[str]:
    controls = [rf"({_CONTROLS})([-_.# ]?\d+)*"]
    if named:  # NT1 is a guide of the control NT, but C1 and AAVS12 are other genes
        is_word = len(named) > 1 and not named[-1].isdigit()
        controls.insert(0, rf"{re.escape(named)}([-_.# ]{'?' * is_word}\d+)*")
    return re.compile(rf"(?<![^\W_])({'|'.join(controls)})(?![^\W_])", re.IGNORECASE)


def _split(name: str, alone: Collection[str], by_underscore: bool) -> list[str]:
    """A pair, if its genes also stand alone or it also comes the other way round."""
    for joint in _WEAK_JOINTS:
        if found := re.search(joint, name):
            pieces = [piece for piece in re.split(joint, name) if piece]
            is_mirrored = pieces != pieces[::-1] and found[0].join(pieces[::-1]).casefold() in alone
            if is_mirrored or all(piece.casefold() in alone for piece in pieces):
                return pieces
    if by_underscore and not re.search(f"_{_TAG}", name):
        return [piece.strip() for piece in name.split("_") if piece]
    return [name]


def _refuse_doubtful(targets: Mapping[str, Targets], whole: Collection[str]) -> None:
    """Names that differ only by a tag are either guides for one gene, or several genes."""
    seen: dict[str, tuple[str, str]] = {}
    for label, names in sorted(targets.items()):
        for name in names or ():
            stem = name if name.casefold() in whole else re.sub(f"[-_.:#/ (]+{_TAG}", "", name)
            other_name, other = seen.setdefault(outline(stem), (name.casefold(), label))
            if other_name != name.casefold():
                raise ValueError(
                    f"The labels {other!a} and {label!a} may be two guides or spellings of one "
                    f"gene, which could then be in two splits. {_RELABEL}"
                )


def number_conditions(
    labels: Sequence[str], targets: Mapping[str, Targets], column: str, needs_control: bool
) -> tuple[list[tuple[str, ...]], Int[np.ndarray, " cells"]]:
    """Each condition's targets, and each cell's condition or -1.

    Neither the order of cells, nor that of a pair, nor letter case changes the numbering.
    """
    if all(label.strip().casefold() in MISSING for label in targets):
        raise ValueError(f"The column {column!r} holds no labels. Name another with column=.")
    parts = dict(targets)
    if column.casefold() == "guide_ids" and () not in parts.values():
        parts.update({label: () for label in parts if not label.strip()})  # CPA's control
    if needs_control and () not in parts.values():
        raise ValueError(
            f"No label in {column!r} is a known name of a control. Labels include "
            f"{sorted(parts)[:8]}. Name the control with control=, as it would otherwise count as "
            "a perturbed gene. If there is none, pass control=False."
        )
    every_name = {name for names in parts.values() for name in names or ()}
    spelling = {name.casefold(): name for name in sorted(every_name, reverse=True)}
    keys = {
        label: tuple(sorted({name.casefold() for name in names}))
        for label, names in parts.items()
        if names is not None
    }
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())))}
    of_cell = np.array([numbers[keys[label]] if label in keys else -1 for label in labels])
    if n_missing := int((of_cell < 0).sum()):
        warnings.warn(
            f"{n_missing} cells have no label in {column!r} and are left out. If an empty label "
            "also means the control, pass control=''.",
            stacklevel=2,
        )
    return [tuple(spelling[name] for name in key) for key in numbers], of_cell


def choose_held_out(
    targets: Sequence[tuple[str, ...]], names: Sequence[str], share: float, seed: int
) -> Bool[np.ndarray, " conditions"]:
    """Pairs if there are enough, or else single perturbations. Never the control."""
    perturbed = [index for index, each in enumerate(targets) if each]
    count = max(1, int(share * len(perturbed) + 0.5))
    if count > len(perturbed) or count == len(targets):
        raise ValueError(
            f"With held_out={share}, the conditions {list(names)} cannot fill both a training and "
            "a test split. Lower held_out, or check that column= names the perturbation."
        )
    pairs = [index for index in perturbed if len(targets[index]) > 1]
    singles = [index for index in perturbed if len(targets[index]) == 1]
    candidates = next(group for group in (pairs, singles, perturbed) if len(group) >= count)

    # Saved models depend on this rule. A hash, unlike a generator, is the same in every version.
    def rank(index: int) -> bytes:
        return hashlib.sha256(f"{seed}/{names[index].casefold()}".encode()).digest()

    return np.isin(np.arange(len(targets)), sorted(candidates, key=rank)[:count])
