"""Generative models in Pyro. The shipped scenes are built when they are first used."""

from importlib import import_module

from programs.camera import Camera
from programs.distributions import Angle, Anywhere, Choice, LogLogistic
from programs.likelihoods import Cauchy, Gaussian, Poisson, Textured
from programs.scene import Scene
from programs.vectorized import ProgramError

__all__ = [
    "Angle",
    "Anywhere",
    "Camera",
    "Cauchy",
    "Choice",
    "Gaussian",
    "LogLogistic",
    "Poisson",
    "ProgramError",
    "Scene",
    "Textured",
]

SHIPPED = {
    "shapes": "programs.flat_shapes",
    "clevr": "programs.tabletop",
    "spots": "programs.points",
    "nuclei": "programs.cells",
}


def __getattr__(name: str) -> Scene:
    if name not in SHIPPED:
        raise AttributeError(f"module 'programs' has no attribute {name!r}")
    globals()[name] = import_module(SHIPPED[name]).build()
    return globals()[name]
