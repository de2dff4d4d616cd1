"""Importance sampling of whole scenes: the ICSA paper's ICSA-IS, with Equation 3 in full."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from guides.guide import Guide
from inference.diagnostics.posterior import Calibration
from inference.particles import loop
from inference.particles.loop import Outcome, Plan, Stages
from inference.particles.tempering import calibrated_outcome
from inference.scenes.posterior import ScenePosterior, values_of
from inference.scenes.scoring import Scorer
from inference.scenes.slots import Doubt, SlotProposal
from programs.batch import Scenes
from programs.likelihoods import Gaussian

DOUBT = Doubt(full=0.002, empty=0.005, strays=0.02, sceptics=0.03)
_ANY_NOISE = 0.002  # the share of particles whose noise comes from its prior
_HOPELESS = 1000.0  # nats


class Weighing(Stages):
    """One stage, which weighs finished scenes."""

    scenes: Scenes
    #: Of each particle, ``log prior - log q`` without its noise.
    log_ratio: Tensor
    #: For each image, the rung of the noise that best suits its best scene.
    level: Tensor

    def __init__(self, scorer: Scorer, plan: Plan) -> None:
        self.scorer, self.plan = scorer, plan
        self.image = torch.arange(plan.total, device=plan.device) // (plan.total // plan.problems)

    def reweight(self, log_weights: Tensor) -> Tensor:
        noise = self._draw_noise()
        return (self.log_ratio + noise + self.score(self.scenes.noise)).view(self.plan.shape)

    def score(self, noise: Tensor) -> Tensor:
        """Each log likelihood at this noise. An impossible scene is not rendered."""
        rows = (self.log_ratio > -torch.inf).nonzero()[:, 0]
        scores = torch.full_like(self.log_ratio, -torch.inf)
        scores[rows] = self.scorer.score(self.scenes.replace(noise=noise)[rows], self.image[rows])
        return scores

    def profile(self, scores: Tensor) -> Tensor:
        """``[images, rungs]``: the log likelihood of the noise, given each image's best scene."""
        images = torch.arange(self.plan.problems, device=scores.device)
        top, best = scores.view(len(images), -1).max(1)
        scenes = self.scenes[best + images * (len(scores) // len(images))]
        # Where no scene is possible an empty one stands in, and the engine names the cause.
        scenes.present &= (top > -torch.inf)[:, None]
        scenes.world = scenes.world.where(
            top.isfinite()[:, None], self.scorer.prior.survey_worlds[0]
        )
        return self.scorer.noise_profile(scenes)

    def _draw_noise(self) -> Tensor:
        """Give each particle a noise level, and return its ``log prior - log q``.

        The noise is far too well determined to draw blindly. Only scenes about as good as the best
        can carry weight, and they all suit about the same level. The proposal may depend on every
        particle's scene without bias, as the noise is drawn last.
        """
        rungs = self.scorer.ladder.rungs
        self.level = self.image.new_zeros(self.plan.problems)
        if rungs == 1:
            return torch.zeros_like(self.log_ratio)
        middle = torch.full_like(self.image, rungs // 2)
        scores = self.score(middle)
        profile = self.profile(scores)
        self.level, scale = profile.argmax(1), self.scorer.ladder.scale
        # Each level costs its own work, so scenes that are far behind share the likeliest one.
        behind = scores.view(len(profile), -1).amax(1)[self.image] - scores
        hopeless = behind * (scale(middle) / scale(self.level)[self.image]).square() > _HOPELESS
        wide = profile.softmax(1).lerp((profile / 6).softmax(1), 0.25)
        probs = torch.stack([wide, torch.zeros_like(wide).scatter_(1, self.level[:, None], 1.0)])
        probs = probs * (1 - _ANY_NOISE) + _ANY_NOISE / rungs
        draws = torch.multinomial(probs.flatten(0, 1), len(scores) // len(wide), replacement=True)
        self.scenes.noise = draws.view(2, -1).gather(0, hopeless.long()[None])[0]
        return -(probs[hopeless.long(), self.image, self.scenes.noise] * rungs).log()

    def unfinished(self) -> bool:
        return False

    def resample(self, rows: Tensor) -> None:
        self.scenes = self.scenes[rows]

    def blame(self, population: int) -> str:
        if (self.log_ratio.view(self.plan.shape)[population] == -torch.inf).all():
            return "the prior rules out every proposed scene; use more particles, or inference.smc"
        return "site 'image' has no density under any scene that was proposed"


def collect(
    scorer: Scorer, scenes: Scenes, outcome: Outcome, plan: Plan, warnings: Sequence[str] = ()
) -> list[ScenePosterior]:
    """One posterior for each image, from particles ordered by image, then run, then particle."""
    posteriors, size = [], plan.runs * plan.particles
    for index, target in enumerate(scorer.targets):
        own = scenes[index * size : (index + 1) * size].to("cpu").clone()
        posteriors.append(
            ScenePosterior(
                values_of(target, own, plan.runs),
                outcome[index * plan.runs : (index + 1) * plan.runs],
                choices=target.prior.world.layout.labels,
                warnings=list(warnings),
                scene=target.scene,
                program=target.program,
                observation=target.observation,
                ladder=target.ladder,
                particles=own,
                path=target.program.path,
            )
        )
    return posteriors


def weigh(
    scorer: Scorer,
    guide: Guide | None,
    plan: Plan,
    calibrate: float | None = None,
) -> list[ScenePosterior]:
    """Weighted draws from the guide, or from the prior.

    With ``calibrate``, the likelihood is widened until ESS/K is that fraction.
    """
    stages = Weighing(scorer, plan)
    if guide is None:
        stages.scenes = scorer.prior.sample(plan.total, scorer.ladder)
        stages.log_ratio = torch.zeros(plan.total, dtype=torch.float64, device=plan.device)
    else:
        proposal = SlotProposal(scorer, guide, plan, DOUBT)
        scenes, sceptical = proposal.start()
        scenes.present = proposal.flip() & ~sceptical[:, None]
        rows, slots = scenes.present.nonzero(as_tuple=True)
        scenes.objects[rows, slots] = proposal.draw(
            rows, slots, proposal.usable(scenes.world)[rows]
        )
        stages.scenes = proposal.with_strays(scenes, sceptical)
        stages.log_ratio = proposal.log_ratio(stages.scenes, sceptical)
    outcome = loop.run(stages, plan)
    posteriors = collect(scorer, stages.scenes, outcome, plan)
    if calibrate is not None:
        _calibrate(stages, posteriors, calibrate)
    return posteriors


def _calibrate(stages: Weighing, posteriors: list[ScenePosterior], fraction: float) -> None:
    """Raise each weight to a power. For a Gaussian, that divides sigma by the power's root.

    The guide's density is tempered too, so the target is ``q^(1-b) * (prior * likelihood)^b``. To
    widen the likelihood alone would lead back to the prior, which a guide's draws do not cover: the
    ESS would stay low at every sigma, and the weight would go to the few draws that ignore it.
    """
    scores = stages.score(stages.level[stages.image]).view(len(posteriors), -1).cpu()
    ratios = stages.log_ratio.view(len(posteriors), -1).cpu()
    scales = stages.scorer.ladder.scale(stages.level).tolist()
    gaussian = isinstance(stages.scorer.scene.likelihood, Gaussian)
    for posterior, ratio, score, scale in zip(posteriors, ratios, scores, scales):
        parts = posterior.outcome, torch.zeros_like(ratio), ratio + score
        outcome, power, reached = calibrated_outcome(*parts, fraction, 1.0)
        sigma = scale / math.sqrt(power) if gaussian else None
        posterior.outcome = outcome
        posterior.calibration = Calibration(fraction, reached, power, sigma)
