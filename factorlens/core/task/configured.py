"""Objects that remember the arguments they were made with."""

import inspect
from abc import ABCMeta
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from factorlens.core.checks import check_name
from factorlens.core.defaults import defaults_for


def _own(value: Any) -> Any:
    """A copy of a container, so that the caller's later changes to it are not recorded."""
    if type(value) in (list, tuple):
        return type(value)(map(_own, value))
    return {key: _own(item) for key, item in value.items()} if type(value) is dict else value


def _is_empty(value: object) -> bool:
    return isinstance(value, dict | list | set) and not value


class _RecordsOptions(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        parameters = list(signature.parameters.values())[1:]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for name in kwargs:
                check_name(f"{cls.__name__} option", name, [known.name for known in parameters])
        with defaults_for(cls):
            instance = super().__call__(*args, **kwargs)
        bound = signature.replace(parameters=parameters).bind(*args, **kwargs)
        # Defaults are recorded too, so that a saved task outlives a change of default.
        bound.apply_defaults()
        options = dict(bound.arguments)
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                options.update(options.pop(parameter.name))
            elif parameter.kind is parameter.VAR_POSITIONAL and not options[parameter.name]:
                del options[parameter.name]
        vars(instance)["_options"] = {name: _own(value) for name, value in options.items()}
        vars(instance)["_caches"] = frozenset(
            name
            for name, value in vars(instance).items()
            if name[0] == "_" and "cache" in name and (value is None or _is_empty(value))
        )
        instance._check_declaration()
        return instance


class Configured(metaclass=_RecordsOptions):
    """Its options are fixed once it is made, so that they always describe it."""

    _options: dict[str, Any]
    _caches: frozenset[str]  # attributes that do not count among its contents
    _data_options: tuple[str, ...] = ()  # those that only say where its data came from

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, defaults included."""
        return dict(_own(self._options))

    def replace(self, **options: Any) -> Self:
        """A new one with some options changed."""
        return type(self)(**{**self._options, **options})

    def _data_digest(self) -> str | None:
        """Of the data as it was read. It stands for `_data_options` wherever tasks are compared."""
        return None

    def _data_tensors(self) -> Mapping[str, Tensor]:
        """The data to save with a model. Empty if there is none, or too much."""
        return {}

    @classmethod
    def _from_data(cls, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """From saved options and `_data_tensors`, without opening a file."""
        raise TypeError(f"{cls.__name__} saves no data")

    @classmethod
    def _from_options(cls, options: Mapping[str, Any]) -> Self:
        """From a record with no digest of any data, which is all that earlier releases saved."""
        return cls(**options)

    def _check_declaration(self) -> None:
        """Runs after the subclass's own `__init__`."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_options", ()):
            raise AttributeError(
                f"{name} is fixed once a {type(self).__name__} is made. "
                f"Use .replace({name}=...) to get a changed copy."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({listed})"
