"""Setting a latent's value in a site's activations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from factorlens.analysis.interventions.edits import Edit
from factorlens.analysis.interventions.leace import Code, Projection, changing, random_basis
from factorlens.analysis.passes import Hook, Vectors
from factorlens.core.checks import check_name
from factorlens.core.protocol import Model
from factorlens.core.variables import Continuous, Variable, variable_from_json

ClassNames = Mapping[str, Sequence[str]]


class Steering(Edit):
    """Removes a subspace's part of the activation, and adds its mean at the wanted value."""

    def hook(self, model: Model, to: Any = None) -> Hook:
        if to is None:
            return self.towards(model, self.tensors["value"][None])
        variables = {name: variable_from_json(v) for name, v in self.notes["variables"].items()}
        encoded = encode_values(
            variables, checked_values(variables, to, self.notes.get("class_names", {}))
        )
        check_seen(Code(*(self.tensors[f"code_{name}"] for name in Code._fields)), encoded)
        return self.towards(model, encoded[None])

    def towards(self, model: Model, encoded: Float[Tensor, "#batch width"]) -> Hook:
        without = Projection.among(self.tensors).apply
        offset = self.tensors.get("offset")
        shift = (encoded - self.tensors["code_mean"]) @ self.tensors["slopes"]

        def steered(vectors: Vectors) -> Vectors:
            rest = without(vectors if offset is None else vectors + offset.to(vectors))
            return rest + shift[:, None].to(rest.device)

        return changing(model, self.site, steered)

    def turned_at_random(self, generator: torch.Generator) -> "Steering":
        """Each episode's change has the same length, but lies in a random subspace."""
        writer, slopes = self.tensors["writer"], self.tensors["slopes"]
        own = torch.linalg.qr(writer.T).Q
        other = random_basis(len(own), own.shape[1], generator)
        turned = {"writer": writer @ own @ other.T, "slopes": slopes @ own @ other.T}
        return replace(self, tensors={**self.tensors, **turned})


def checked_values(
    variables: Mapping[str, Variable], value: Any, class_names: ClassNames
) -> list[Shaped[Tensor, "..."]]:
    given = value if isinstance(value, Mapping) else {next(iter(variables)): value}
    if given.keys() != variables.keys():
        reason = ", because they only change together" if len(variables) > 1 else ""
        raise ValueError(f"The value must be a dict with the keys {list(variables)}{reason}.")
    values = []
    for name, variable in variables.items():
        own = given[name]
        if isinstance(own, str) and name in class_names:
            check_name(name, own, class_names[name])
            own = class_names[name].index(own)
        try:
            own = torch.as_tensor(own).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"The value of {name} must be a number, a list or a tensor, with classes as "
                f"integers. Got {given[name]!r}."
            ) from error
        own = own.float() if isinstance(variable, Continuous) else own
        own = own.reshape(variable.shape) if own.numel() == variable.size == 1 else own
        variable.check_shape(f"The value of {name}", own, ())
        variable.check_values(f"The value of {name}", own)
        values.append(own)
    return values


def encode_values(
    variables: Mapping[str, Variable], values: Sequence[Shaped[Tensor, "..."]]
) -> Float[Tensor, "*lead width"]:
    pairs = zip(variables.values(), values, strict=True)
    return torch.cat([variable.encode(own).double() for variable, own in pairs], dim=-1)


def check_seen(code: Code, encoded: Float[Tensor, " width"]) -> None:
    """A linear fit extends along what varied, and says nothing about any other direction."""
    rebuilt = code.mean + code(encoded) @ code.from_white
    size = encoded.abs() + code.mean.abs() + code.from_white.norm(dim=0)
    if ((rebuilt - encoded).abs() > 1e-4 * size).any():
        raise ValueError(
            "No episode of the fit shows what this value looks like: it has a class that never "
            "came up, or changes something that never varied. Choose a value that the task draws, "
            "or raise n_episodes."
        )
