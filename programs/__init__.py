"""Generative models in Pyro. ``shapes`` and ``clevr`` are built when they are first used."""

from importlib import import_module

from programs.distributions import Angle, Choice
from programs.likelihoods import Cauchy, Gaussian, Poisson
from programs.scene import Scene
from programs.vectorized import ProgramError

__all__ = ["Angle", "Cauchy", "Choice", "Gaussian", "Poisson", "ProgramError", "Scene"]

SHIPPED = {"shapes": "programs.flat_shapes", "clevr": "programs.tabletop"}


def __getattr__(name: str) -> Scene:
    if name not in SHIPPED:
        raise AttributeError(f"module 'programs' has no attribute {name!r}")
    globals()[name] = import_module(SHIPPED[name]).build()
    return globals()[name]
