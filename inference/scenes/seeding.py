"""Where the pilot starts: at the guide's best guess, or at an empty scene."""

import torch
from torch import Tensor

from guides.guide import Guide
from inference.scenes.appraisal import Appraiser
from inference.scenes.scoring import Hypotheses
from inference.scenes.stacking import spaced
from programs.batch import Scenes

_GHOSTLY = 0.05  # the least presence at which one of the guide's slots is looked into
_WORLDS = 16


def seed(appraiser: Appraiser, guide: Guide | None) -> tuple[Hypotheses, Tensor]:
    """One scene for each image, with spare slots for ghosts; and which slots hold something."""
    scorer, prior = appraiser.scorer, appraiser.prior
    count, slots = len(scorer.pixels), 2 * prior.slots + 8
    image = torch.arange(count, device=scorer.device)
    live = image.new_zeros(count, slots, dtype=torch.bool)
    scenes = Hypotheses(
        prior.survey[0].repeat(count, slots, 1),
        live.clone(),
        spaced(live.float()),
        prior.survey_worlds[:1].repeat(count, 1),
        torch.full_like(image, scorer.ladder.rungs * 2 // 3),
        image.new_zeros(count, slots, 4),
        image,
    )
    if guide is None:
        scenes.world = _best_world(appraiser, scenes)
        return scenes, live

    guess = guide(scorer.pixels, prior.slots)
    if guide.world_heads:
        world = guide.world_heads.draw(guess.summary, greedy=True).to(scenes.world.dtype)
        run = prior.world.run(world, mode="clamp")
        scenes.world = run.values.where(run.log_prior[:, None] > -torch.inf, scenes.world)
    presence, order = guess.presence.topk(min(guess.presence.shape[1], slots))
    modes, anchors = (x[image[:, None], order].flatten(0, 1) for x in (guess.modes, guess.anchors))
    size = presence.shape[1]
    objects = guide.objects(prior, modes, anchors, scenes.world.repeat_interleave(size, 0))
    admitted = appraiser.admit(objects.view(count, size, -1), scenes.world)
    scenes.objects[:, :size], scenes.boxes[:, :size] = admitted.objects, admitted.boxes
    live[:, :size] = (presence > _GHOSTLY) & (admitted.log_prior > -torch.inf)
    scenes.present[:, :size] = live[:, :size] & (presence > 0.5)
    scenes.present[:, prior.slots :] = False
    scenes.depth = scenes.depth.flip(1)  # what the guide is surest of is least likely to be covered
    return scenes, live


def _best_world(appraiser: Appraiser, scenes: Hypotheses) -> Tensor:
    """For each image, the draw from the prior that explains it best with no objects."""
    scorer, worlds = appraiser.scorer, appraiser.prior.survey_worlds[:_WORLDS]
    if not appraiser.prior.has_world:
        return scenes.world
    empty: Scenes = scenes[scenes.image.repeat_interleave(len(worlds))]
    empty.world = worlds.repeat(len(scenes), 1)
    scores = scorer.score(empty, scenes.image.repeat_interleave(len(worlds)))
    return worlds[scores.view(len(scenes), -1).argmax(1)]
