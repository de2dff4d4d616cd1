"""One mover through the particle filter, with a likelihood that is calibrated by ESS."""

from typing import Any

import torch
from torch import Tensor

from guides.agents.inverse import Inverse
from inference.agents.learning import movers
from inference.api import CALIBRATION, smc
from inference.diagnostics.posterior import Posterior
from inference.particles.tempering import solve_step
from programs.agents.chain import Mover
from programs.agents.model import AgentModel, Factors, Steps
from programs.agents.tracks import Tracks

_ROWS = 256


def _power(log_weights: Tensor) -> Tensor:
    """The largest power up to 1 at which these weights keep the ICSA paper's ESS."""
    ratio = log_weights[None].double()
    ess = ratio.new_tensor([CALIBRATION * len(log_weights)])
    return solve_step(torch.zeros_like(ratio), ratio, ess, torch.ones_like(ess))[0].float()


@torch.no_grad()
def mover(model: AgentModel, tracks: Tracks, entity: int, calibrate: bool = False) -> Mover:
    """The ``init``/``step`` model of one entity, with a step for each frame that it is in."""
    tracks = tracks.to(model.rate.device)
    options = (movers(model, tracks) & tracks.present[:-1].any(0)).nonzero()[:, 0].tolist()
    if entity not in options:
        raise ValueError(f"entity {entity} does not move; the ones that do are {options}")
    states, frames = model.looks.situate(tracks), tracks.present[:-1, entity].nonzero().T
    parts = [
        model.factors(Steps.of(states, part, part.new_tensor([entity]), part >= 0))[0]
        for part in frames.split(_ROWS, 1)
    ]
    odds = model.prior(tracks.kind[frames[0, 0], entity])
    return Mover(Factors.join(parts), entity, odds, _power if calibrate else None)


def particle_filter(
    model: AgentModel, tracks: Tracks, entity: int, calibrate: bool = True, **options: Any
) -> Posterior:
    """``inference.smc`` on :func:`mover`, with the inverse dynamics as its guide.

    Args:
        calibrate: In a frame that would leave fewer than a tenth of the particles effective, lower
            the likelihood's power until it does not. Other frames are left as they are.
    """
    chain = mover(model, tracks, entity, calibrate)
    return smc(chain, range(len(chain)), guide=Inverse(chain), device=model.rate.device, **options)
