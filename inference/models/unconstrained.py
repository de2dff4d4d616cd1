"""A Pyro program over unconstrained coordinates, in which the sampler makes its moves.

Each continuous site is replaced by its distribution on the real line, Jacobian included, and the
model is handed the constrained value. The map is made afresh in each run, so bounds may follow
other sites. Particles keep the coordinates: half of Gamma(0.001, 0.001) lies below the least
float64, where only the logarithm exists.
"""

import math
from collections.abc import Collection
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to, constraints, transforms
from torch.nn.functional import logsigmoid, pad

from inference.models.guided import PRIOR
from inference.models.rare import Defensive
from programs.densities import log_density
from programs.sampling import draw
from programs.sites import Site, elementwise_support, unwrapped
from programs.vectorized import Vectorized

# These are matched exactly, since a subclass may have another density.
_LOCATION_SCALE = dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.LogNormal
_SCALE = dist.HalfNormal, dist.HalfCauchy


class Free(dist.TorchDistribution):
    """The distribution of the unconstrained coordinates of ``fn``.

    With ``standard``, they are also freed of its location and scale: the non-centred form.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, fn: Any, standard: bool = False) -> None:
        self.fn, self.base, self.standard = fn, unwrapped(fn), standard
        circular = isinstance(self.base, dist.VonMises)
        self.bijection = biject_to(
            constraints.interval(-math.pi, math.pi) if circular else fn.support
        )
        shape = self.bijection.inverse_shape(fn.shape())
        super().__init__(fn.batch_shape, shape[len(fn.batch_shape) :], validate_args=False)

    @staticmethod
    def of(fn: Any, standard: bool = False) -> "Free":
        kind = type(unwrapped(fn))
        if kind in (dist.Gamma, dist.InverseGamma, dist.Chi2):
            return _LogGamma(fn)
        return _Sticks(fn) if kind in (dist.Beta, dist.Dirichlet) else Free(fn, standard)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def scaling(self) -> transforms.AffineTransform:
        """From the non-centred coordinates to the centred ones."""
        family = self.base
        if isinstance(family, _SCALE):
            return transforms.AffineTransform(family.scale.log(), 1.0)
        return transforms.AffineTransform(family.loc, family.scale)

    def constrain(self, free: Tensor) -> Tensor:
        return self.bijection(self.scaling(free) if self.standard else free)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        free = self.bijection.inv(draw(self.fn, sample_shape))
        return self.scaling.inv(free) if self.standard else free

    def log_prob(self, free: Tensor) -> Tensor:
        leading = free.ndim - self.event_dim
        if self.standard:
            return _summed(_standard_log_prob(self.base, free), leading)
        value = self.bijection(free)
        terms = log_density(self.fn, value, masked=False)[0]
        return terms + _summed(self.bijection.log_abs_det_jacobian(free, value), leading)


def _standard_log_prob(family: Any, free: Tensor) -> Tensor:
    """Not by way of the centred value: a tiny scale rounds that to the location, where the density
    is at its peak whatever ``free`` is, and particles would then run down a funnel's neck."""
    zero, one = free.new_zeros(()), free.new_ones(())
    if isinstance(family, _SCALE):
        terms = type(family)(one).log_prob(free.exp()) + free
    elif isinstance(family, dist.StudentT):
        terms = dist.StudentT(family.df, zero, one).log_prob(free)
    else:
        kind = dist.Normal if isinstance(family, dist.LogNormal) else type(family)
        terms = log_density(kind(zero, one), free)[0]
    return terms.where(family.scale > 0, torch.nan)


class _LogGamma(Free):
    """The logarithm of a Gamma or inverse Gamma variable."""

    @property
    def _sign(self) -> int:
        return -1 if isinstance(self.base, dist.InverseGamma) else 1

    def constrain(self, free: Tensor) -> Tensor:
        limit = -math.log(torch.finfo(free.dtype).tiny) / 2  # its square must exist too
        return free.clamp(-limit, limit).exp()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        concentration = self.base.concentration.expand(self.shape())
        return self._sign * (_log_gamma(concentration, sample_shape) - self.base.rate.log())

    def log_prob(self, free: Tensor) -> Tensor:
        concentration, unit = self.base.concentration, self._sign * free + self.base.rate.log()
        terms = concentration * unit - unit.exp() - concentration.lgamma()
        return _summed(terms.where(concentration > 0, torch.nan), free.ndim - self.event_dim)


class _Sticks(Free):
    """The logits of the stick-breaking shares of a Dirichlet, or of a Beta as one of two parts."""

    @property
    def _pair(self) -> bool:
        return isinstance(self.base, dist.Beta)

    @property
    def _concentration(self) -> Tensor:
        return (self.base._dirichlet if self._pair else self.base).concentration

    def _log_parts(self, free: Tensor) -> Tensor:
        free = free[..., None] if self._pair else free
        return pad(logsigmoid(free), (0, 1)) + pad(logsigmoid(-free).cumsum(-1), (1, 0))

    def constrain(self, free: Tensor) -> Tensor:
        limits = torch.finfo(free.dtype)
        parts = self._log_parts(free).exp().clamp(limits.tiny**0.5, 1 - limits.eps)
        return parts[..., 0] if self._pair else parts

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*self.fn.shape(), 2) if self._pair else self.fn.shape()
        logs = _log_gamma(self._concentration.expand(shape), sample_shape)
        free = logs[..., :-1] - logs[..., 1:].flip(-1).logcumsumexp(-1).flip(-1)
        return free[..., 0] if self._pair else free

    def log_prob(self, free: Tensor) -> Tensor:
        concentration = self._concentration.where(self._concentration > 0, torch.nan)
        terms = (concentration * self._log_parts(free) - concentration.lgamma()).sum(-1)
        return _summed(terms + concentration.sum(-1).lgamma(), free.ndim - self.event_dim)


def _log_gamma(concentration: Tensor, sample_shape: Any) -> Tensor:
    """Gamma(a) is Gamma(a + 1) times U^(1/a), whose logarithm cannot underflow."""
    larger = draw(dist.Gamma(concentration + 1, torch.ones_like(concentration)), sample_shape)
    uniform = 1 - torch.rand(larger.shape, dtype=larger.dtype, device=larger.device)
    return larger.log() + uniform.log() / concentration


def _summed(terms: Tensor, leading: int) -> Tensor:
    return terms.flatten(leading).sum(-1) if terms.ndim > leading else terms


def has_bijection(fn: Any) -> bool:
    if constraints.is_dependent(fn.support) or fn.support.is_discrete:
        return False
    try:
        biject_to(fn.support)
    except NotImplementedError:
        return False
    return True


class _Unconstrain(Messenger):
    def __init__(self, space: "Space") -> None:
        super().__init__()
        self.space = space
        self.corrections: dict[str, Tensor] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, space = message["name"], self.space
        if name in space.mapped:
            message["fn"] = Free.of(message["fn"], name in space.standard)
        elif name in space.rare:
            message["fn"] = Defensive(message["fn"])
        elif name in space.model.deterministic:
            message["stop"] = True

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        fn, value = message["fn"], message["value"]
        if isinstance(fn, Free):
            message.update(fn=fn.fn, value=fn.constrain(value))
        elif isinstance(fn, Defensive):
            self.corrections[message["name"]] = fn.correction(value)
            message["fn"] = fn.fn


class Space:
    """``model`` as a ``program`` whose continuous sites range over all reals.

    Args:
        rare: Discrete sites that start from a :class:`Defensive` mixture. The prior's ratio to it
            joins the likelihood.
        centred: If false, each site whose location or scale follows another is standardised.
    """

    def __init__(self, model: Vectorized, rare: Collection[str] = (), centred: bool = True) -> None:
        self.model, self.rare = model, rare
        continuous = [site for site in model.layout if has_bijection(site.fn)]
        self.dependent = {
            site.name
            for site in continuous
            if site.name not in model.roots
            and type(unwrapped(site.fn)) in (*_LOCATION_SCALE, *_SCALE)
        }
        self.standard = set() if centred else self.dependent
        self.mapped = {site.name for site in continuous if _is_bounded(site)} | self.dependent
        self.program = Vectorized(self._run, model.device, model.data)
        names, layout = {site.name for site in continuous}, self.program.layout
        self.others = [site for site in layout if site.name not in names]
        own = [site.name in names for site in layout for _ in range(site.example.numel())]
        self.columns = torch.tensor(own, dtype=torch.bool, device=model.device).nonzero()[:, 0]

    def _run(self) -> None:
        with _Unconstrain(self) as handler:
            self.model.fn()
        for name, terms in handler.corrections.items():
            pyro.factor(name + PRIOR, terms)

    def constrain(self, rows: Tensor) -> Tensor:
        """The model's own rows."""

        def value(message: dict[str, Any]) -> Tensor | None:
            fn = message["fn"]
            return fn.constrain(message["value"]) if isinstance(fn, Free) else None

        values = vars(self.program.layout.unpack(rows)) | self.program.collect(value, rows)
        return self.model.layout.pack(values, self.model.blank(len(rows)))

    def switch(self, rows: Tensor) -> Tensor:
        """Centred rows as non-centred ones, or the reverse."""

        def other(message: dict[str, Any]) -> Tensor | None:
            if message["name"] not in self.dependent:
                return None
            scaling = message["fn"].scaling
            return (scaling if self.standard else scaling.inv)(message["value"])

        return self.program.layout.pack(self.program.collect(other, rows), rows)


def _is_bounded(site: Site) -> bool:
    return site.period is not None or elementwise_support(site.fn) is not constraints.real
