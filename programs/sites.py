"""A program's latent sites, and how their values pack into one flat vector."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, VonMises, constraints

from renderers.record import Record


def innermost(wrapped: Any, attribute: str) -> Any:
    """Follow ``attribute`` through wrappers such as ``to_event`` and ``mask``."""
    while hasattr(wrapped, attribute) and not hasattr(wrapped, "transforms"):
        wrapped = getattr(wrapped, attribute)
    return wrapped


def unwrapped(fn: Any) -> Any:
    """``fn`` without ``to_event``, ``mask`` and ``expand``. Other wrappers change its density."""
    while isinstance(fn, Independent | MaskedDistribution | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def elementwise_support(fn: Distribution) -> Any:
    """The constraint on each element of a value of ``fn``."""
    return innermost(fn.support, "base_constraint")


@dataclass(frozen=True)
class Site:
    """A latent site, as one run of its program showed it."""

    name: str
    fn: Distribution
    example: Tensor
    columns: slice

    @cached_property
    def discrete(self) -> bool:
        return bool(getattr(self.fn.support, "is_discrete", False))

    @cached_property
    def labels(self) -> tuple[Any, ...] | None:
        return getattr(innermost(self.fn, "base_dist"), "labels", None)

    @cached_property
    def period(self) -> float | None:
        """The length of the circle that the site lies on, if it does."""
        base = innermost(self.fn, "base_dist")
        return math.tau if isinstance(base, VonMises) else getattr(base, "period", None)

    def wrap(self, value: Tensor) -> Tensor:
        """Bring a circular value into its range; leave any other as it is."""
        if self.period is None:
            return value
        start = getattr(elementwise_support(self.fn), "lower_bound", -self.period / 2)
        return (value - start) % self.period + start

    @cached_property
    def finite(self) -> bool:
        """Whether each element takes one of finitely many integers."""
        support = elementwise_support(self.fn)
        return support is constraints.boolean or isinstance(support, constraints.integer_interval)


class Layout:
    """Packs one value of each site into a row of a matrix. Discrete values are stored exactly."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = tuple(sites)
        self.names = [site.name for site in sites]
        self._by_name = dict(zip(self.names, sites))
        self.width = sites[-1].columns.stop if sites else 0
        self.labels = {site.name: site.labels for site in sites if site.labels}
        double = any(site.example.dtype == torch.float64 for site in sites)
        self.dtype = torch.float64 if double else torch.float32

    def __iter__(self) -> Iterator[Site]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def __getitem__(self, name: str) -> Site:
        return self._by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def unpack(self, rows: Tensor) -> Record:
        """``[..., width]`` to a record whose sites have their own shapes and types."""
        values = {
            site.name: rows[..., site.columns]
            .reshape(rows.shape[:-1] + site.example.shape)
            .to(site.example.dtype)
            for site in self.sites
        }
        return Record(values, self.labels)

    def views(self, rows: np.ndarray) -> Record:
        """As :meth:`unpack`, but of an array, and with floats for labels."""
        shapes = ((site, rows.shape[:-1] + site.example.shape) for site in self.sites)
        return Record({s.name: rows[..., s.columns].reshape(shape) for s, shape in shapes})

    def pack(self, values: Mapping[str, Tensor] | Record, rows: Tensor) -> Tensor:
        """``rows`` with the sites in ``values`` replaced."""
        pieces = [
            values[site.name].reshape(rows[..., site.columns].shape).to(rows.dtype)
            if site.name in values
            else rows[..., site.columns]
            for site in self.sites
        ]
        return torch.cat(pieces, -1) if pieces else rows
