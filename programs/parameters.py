"""A scene's ``pyro.param``s. The scene keeps their values, and Pyro's global store is not used."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints, transform_to

from programs.densities import ProgramError

_PYRO = threading.RLock()  # all threads share Pyro's stack of handlers


@dataclass(frozen=True)
class Parameter:
    value: Tensor
    constraint: Any

    @property
    def unconstrained(self) -> Tensor:
        return transform_to(self.constraint).inv(self.value)

    def constrained(self, free: Tensor) -> Tensor:
        if self.constraint is constraints.positive:  # the commonest, and quicker without torch's
            return free.exp()
        return transform_to(self.constraint)(free)


def table(fitted: Mapping[str, Any], fixed: Mapping[str, float]) -> Callable[[str], Tensor]:
    """A function from a name to its ``pyro.param``, given each one's first value.

    A fitted one is positive, unless it is given as ``(first, low, high)``.
    """

    def param(name: str) -> Tensor:
        if name in fixed:
            return pyro.param(name, lambda: torch.tensor(fixed[name]))
        first, *bounds = value if isinstance(value := fitted[name], tuple) else (value,)
        constraint = constraints.interval(*bounds) if bounds else constraints.positive
        return pyro.param(name, lambda: torch.tensor(first), constraint=constraint)

    return param


class _Supplier(Messenger):
    def __init__(self, supply: Callable[[dict[str, Any]], Tensor]) -> None:
        super().__init__()
        self.supply = supply

    def _process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "param":
            message.update(value=self.supply(message), stop=True, done=True)

    def _postprocess_message(self, message: dict[str, Any]) -> None:
        """Nothing to do."""


def declaring(found: dict[str, Parameter]) -> Messenger:
    """Notes each parameter that is used in its scope, with its first value and its constraint."""

    def note(message: dict[str, Any]) -> Tensor:
        name, first = message["name"], (*message["args"], None)[1]
        if name not in found:
            if first is None and name not in pyro.get_param_store():
                raise ProgramError(f"give the parameter {name!r} a value where it is first used")
            first = pyro.get_param_store()[name] if first is None else first
            value = torch.as_tensor(first() if callable(first) else first).detach().float().cpu()
            found[name] = Parameter(value, message["kwargs"].get("constraint", constraints.real))
        return found[name].value

    return _Supplier(note)


def supplied(function: Any, value_of: Callable[[str, tuple[Any, ...]], Tensor]) -> Any:
    """``function``, whose parameters are ``value_of`` their names and its arguments."""
    if function is None:
        return None

    @wraps(function, assigned=("__name__",))
    def run(*arguments: Any) -> Any:
        with _PYRO, _Supplier(lambda message: value_of(message["name"], arguments)):
            return function(*arguments)

    return run


def updated(known: Mapping[str, Parameter], values: Mapping[str, Any]) -> dict[str, Parameter]:
    result = dict(known)
    for name, given in values.items():
        if name not in known:
            raise ValueError(f"the scene has no parameter {name!r}; it has {list(known)}")
        value, old = torch.as_tensor(given).detach().float().cpu(), known[name]
        if value.shape != old.value.shape:
            shapes = f"{tuple(old.value.shape)}, not {tuple(value.shape)}"
            raise ValueError(f"the parameter {name!r} has shape {shapes}")
        if not old.constraint.check(value).all():
            raise ValueError(f"the parameter {name!r} must be in {old.constraint}, not {value}")
        result[name] = Parameter(value, old.constraint)
    return result
