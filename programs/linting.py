"""Catches the mistakes in a scene program that would otherwise give a wrong answer in silence."""

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from programs.prior import Prior
from programs.vectorized import ProgramError
from renderers.record import Record

RESERVED = {"count", "image", "noise", "pixel", "sd", "confidence"}


def _index(name: str, value: Tensor, labels: tuple[Any, ...]) -> Tensor:
    """An index that refuses comparison with a label, which a plain tensor would call unequal."""

    class Index(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
        __hash__ = Tensor.__hash__

        def __eq__(self, other: Any) -> Any:
            if isinstance(other, str):
                raise ProgramError(
                    f"site {name!r} is an index into {labels} everywhere but in `draw`; "
                    f"compare it with a number, not with {other!r}"
                )
            return super().__eq__(other)

        def __ne__(self, other: Any) -> Any:
            return ~(self == other)

    return value.as_subclass(Index)


class _Indices(Messenger):
    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if labels := getattr(message["fn"], "labels", None):
            message["value"] = _index(message["name"], message["fn"].sample(), labels)


def lint(
    prior: Prior, interaction: Callable[..., Any] | None, locate: Callable[..., Any] | None
) -> None:
    def guarded(program: Any, row: Tensor) -> Record:
        record, labels = program.layout.unpack(row), program.layout.labels
        return Record(
            {n: _index(n, record[n], labels[n]) if n in labels else record[n] for n in record}
        )

    for row in range(4):
        world = [guarded(prior.world, prior.survey_worlds[row])] if prior.has_world else []
        first, second = (guarded(prior.each, prior.survey[row + shift]) for shift in (0, 1))
        prior.world.trace(_Indices())
        prior.each.trace(lambda fn, world=world: lambda *_: _Indices()(fn)(*world))  # type: ignore[misc]
        if interaction:
            interaction(first, second)
        if locate:
            locate(first, *world)
    run = prior.each.run(prior.survey, prior.survey_worlds)
    for program, log_probs in (
        (prior.each, run.log_probs),
        (prior.world, prior.world.run(prior.survey_worlds).log_probs),
    ):
        for name, column in zip(program.layout.names, log_probs.T):
            if (~column.isfinite()).double().mean() > 0.01:
                raise ProgramError(
                    f"site {name!r} has no density at its own draws; check its parameters"
                )
    prior.locate(prior.survey[:16], prior.survey_worlds[:16])
    if prior.interaction:
        prior.interaction(prior.survey[:64], prior.survey[64:128])
