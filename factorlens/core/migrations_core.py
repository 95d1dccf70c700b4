"""What earlier releases saved of a task."""

from pathlib import Path

from factorlens.core.registry import TaskRecord
from factorlens.core.task import Task


def has_unchecked_files(record: TaskRecord, task: Task) -> bool:
    """Whether the record names files and says nothing of their contents, as old ones may."""
    if record.data or record.options.get("fingerprint") or not task._data_digest():
        return False
    return any(_names_files(record.options.get(name)) for name in task._data_options)


def _names_files(value: object) -> bool:
    value = list(value.values()) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    return any(isinstance(each, str) and Path(each).suffix for each in values)
