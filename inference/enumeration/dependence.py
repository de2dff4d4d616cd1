"""Which latent sites each site's density reads, and which plates it is in."""

from typing import Any

from pyro.ops.provenance import get_provenance, track_provenance
from pyro.poutine.messenger import Messenger

from programs.densities import log_density, scaled_and_masked
from programs.vectorized import Vectorized


class _Readers(Messenger):
    def __init__(self, program: Vectorized) -> None:
        super().__init__()
        self.program = program
        self.scopes: dict[str, frozenset[str]] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, program = message["name"], self.program
        if name in program.layout:
            message["value"] = track_provenance(program.layout[name].example, frozenset({name}))
        elif name not in program.observed:
            return
        density = log_density(message["fn"], program.observation(message))[0]
        self.scopes[name] = get_provenance(scaled_and_masked(density, message))


def scopes_of(program: Vectorized) -> dict[str, frozenset[str]] | None:
    """The latent sites that reach each density, or ``None`` if the code branches on any.

    A write into a tensor can hide a dependence, so check what is built on this against the program.
    """
    program.sample(2)
    if program.mappers["draw"].branches:
        return None
    readers = _Readers(program)
    program.trace(readers)
    return readers.scopes


def plates_of(program: Vectorized, name: str) -> dict[str, int]:
    """Each plate's dimension, counted from the right of the site's batch shape; leftmost first."""
    frames = [f for f in program.messages[name]["cond_indep_stack"] if f.vectorized and f.size > 1]
    return {frame.name: frame.dim for frame in sorted(frames, key=lambda frame: frame.dim)}
