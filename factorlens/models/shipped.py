"""The trained models that come with the package."""

import json
from pathlib import Path

import pandas as pd

from factorlens.core.checks import unknown_name
from factorlens.core.storage import PathLike

FOLDER = Path(__file__).resolve().parent.parent / "trained"


def list_models() -> pd.DataFrame:
    """The trained models that `load` opens by name, with no download: a row for each name.

    The columns are its `kind` and `task`; its `score` in `metric`, beside the `context_free` and
    `reference` scores; the `split`, `n_episodes` and `seed` with which `evaluate` measured those;
    and the `command` that trained it, in a clone of the repository.
    """
    records = {name: json.loads((FOLDER / f"{name}.json").read_bytes()) for name in _names()}
    return pd.DataFrame.from_dict(records, orient="index").rename_axis("name")


def find_folder(path: PathLike) -> PathLike:
    """The folder of a shipped model's name. A `Path`, or a string with a slash, is never a name."""
    if not isinstance(path, str) or Path(path).name != path or path.startswith("~"):
        return path
    if path not in _names():
        if not Path(path).exists():
            raise FileNotFoundError(
                f"{path} is not a folder. Pass the folder that was given to save() or to "
                f"train(out=), or a shipped model's name. {unknown_name('model', path, _names())}"
            )
        return path
    if Path(path).is_dir():
        raise ValueError(
            f"{path!r} is both a shipped model and a folder here. Load './{path}' for yours, "
            f"or {str(FOLDER / path)!r} for the shipped one."
        )
    return FOLDER / path


def _names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.json"))
