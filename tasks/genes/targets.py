"""The genes that a perturbation's label names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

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
_GUIDE_WORD = r"(?i:(sg|g|cr|sh|si)rna|guide|sg|g)"
_GUIDE_MARKS = (
    (rf"^{_GUIDE_WORD}\d+[-_. ](?!{_GUIDE_WORD}\d+$)(?=[^\W\d])", ""),  # sg1_A
    (r"^(?:sgRNA[-_. ]?|sg[-_]|sg(?=[A-Z]))(.+?)(?:[-_.#]\d)?$", r"\1"),  # sgA_1
    (rf"[-_.:#/ (]+{_GUIDE_WORD}[-_.# ]?\d+\)?(?![^\W_])", ""),  # A_g1
    (r"[-_.](?:sgRNA|gRNA|sg|g)[A-Z]$", ""),  # A_sgB
    (r"^([A-Z][A-Z\d-]*)(?:sgRNA|gRNA|guide|sg|g)\d+$", r"\1"),  # STAT1g1, but not Eif4g1
)
# A number, a letter, a replicate, a plasmid or a spacer: it may count guides, or be part of a name.
_TAG = r"(\d+|[a-z]|(?i:rep|r|v|p)\d+|P1P2|p[A-Z]{2}\d+|[ACGT]{15,})\)?(?![^\W_])"
_NUMBERED_FAMILIES = re.compile(r"(nkx\d|krtap\d+|h[1-4]|mir\w+|(ig[hkl]|tr[abdg])[vdj]\d+)-\d+")


def read_targets(
    labels: Collection[str], control: str | None, relabel: Mapping[str, str], genes: Iterable[str]
) -> dict[str, Targets]:
    """`genes` are the measured ones, whose names are never taken apart."""
    given = {plain(label).casefold(): plain(new) for label, new in relabel.items()}
    if unused := given.keys() - {plain(label).casefold() for label in labels}:
        raise ValueError(f"relabel names {min(unused)!r}, but no cell has that label.")
    texts = {label: given.get(plain(label).casefold(), plain(label)) for label in labels}
    texts = {label: _GUIDE_PLACE.sub("", text) for label, text in texts.items()}
    settled = (name for new in given.values() for name in new.split("+"))
    reader = _Reader(control, [*genes, *settled], texts.values())
    parts = {label: reader.parts(text) for label, text in texts.items()}
    alone = {name.casefold() for names in parts.values() for name in names or ()}
    # An underscore joins any two names where nothing else joins a pair.
    by_underscore = not any(_JOINTS.search(text) for text in texts.values())
    targets = {
        label: names and tuple(g for n in names for g in reader.split(n, alone, by_underscore))
        for label, names in parts.items()
    }
    reader.refuse_doubtful(targets)
    has_named = any(t == () and reader.names_control(texts[label]) for label, t in targets.items())
    if control is not None and not has_named:
        raise ValueError(f"No cell is labelled {control!r}. Labels include {sorted(labels)[:8]}.")
    return targets


class _Reader:
    def __init__(
        self, control: str | None, whole_names: Iterable[str], labels: Iterable[str]
    ) -> None:
        self._named = None if control is None else plain(control).casefold()
        self._whole = {name.strip().casefold() for name in whole_names}
        controls = [rf"({_CONTROLS})([-_.# ]?\d+)*"]
        if self._named:  # NT1 is a guide of the control NT, but C1 and AAVS12 are other genes
            is_word = len(self._named) > 1 and not self._named[-1].isdigit()
            controls.insert(0, rf"{re.escape(self._named)}([-_.# ]{'?' * is_word}\d+)*")
        self._controls = re.compile(rf"(?<![^\W_])({'|'.join(controls)})(?![^\W_])", re.IGNORECASE)
        written = (name.strip().casefold() for label in labels for name in _JOINTS.split(label))
        self._written = {name for name in written if not self._controls.search(name)}

    def names_control(self, text: str) -> bool:
        return self._named is not None and self._named in text.casefold()

    def parts(self, text: str) -> Targets:
        """What the sure joints set apart, without guides' numbers and controls."""
        if text.casefold() == self._named:
            return ()
        if text.casefold() in MISSING:
            return None
        names = (self._bare(name.strip()) for name in _JOINTS.split(text))
        return tuple(name for name in names if name.casefold() not in MISSING)

    def _bare(self, name: str) -> str:
        if self._controls.fullmatch(name):
            return ""
        first, *others = re.split("[-_.:/ ]+", name.casefold())
        is_pair = others and self._written >= {first, *others}  # G1_G2, where G2 is a gene
        if is_pair or name.casefold() in self._whole:
            return name
        for mark, rest in _GUIDE_MARKS:
            name = re.sub(mark, rest, name)
        name, n_controls = self._controls.subn("", name)
        return name.strip("-_.:/ ") if n_controls else name

    def split(self, name: str, alone: Collection[str], by_underscore: bool) -> list[str]:
        """A pair, if its genes also stand alone or it also comes the other way round."""
        if name.casefold() in self._whole:
            return [name]
        for joint in _WEAK_JOINTS:
            if not (found := re.search(joint, name)):
                continue
            pieces = [piece for piece in re.split(joint, name) if piece]
            is_mirrored = pieces != pieces[::-1] and found[0].join(pieces[::-1]).casefold() in alone
            if is_mirrored or all(piece.casefold() in alone for piece in pieces):
                return pieces
        if by_underscore and not re.search(f"_{_TAG}", name):
            return [piece.strip() for piece in name.split("_") if piece]
        return [name]

    def refuse_doubtful(self, targets: Mapping[str, Targets]) -> None:
        """Names that differ only by a tag are either guides for one gene, or several genes."""
        by_stem: dict[str, dict[str, str]] = defaultdict(dict)
        for label, names in sorted(targets.items()):
            for name in names or ():
                folded = name.casefold()
                is_gene = folded in self._whole or _NUMBERED_FAMILIES.fullmatch(folded)
                stem = name if is_gene else re.sub(f"[-_.:#/ (]+{_TAG}", "", name)
                by_stem[outline(stem)].setdefault(folded, label)
        for labels in by_stem.values():
            if len(labels) > 1:
                first, second, *_ = labels.values()
                raise ValueError(
                    f"The labels {first!a} and {second!a} may be two guides or spellings of one "
                    "gene, which could then be in two splits. Say which genes such labels mean "
                    "with relabel=, a dict or a function from a label to a name such as 'A' or "
                    "'A+B'. A label that it maps to itself is a gene of its own."
                )
