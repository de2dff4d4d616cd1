"""Where light adds, one object can be two close ones. No birth reaches that, so this move does.

A split shares an object's light between two, and keeps their centre of light where it was. The
second takes its other sites from the prior. A merge is the reverse, of a pair that is close.
"""

import math

import torch
from torch import Tensor

from inference.scenes.moves import Mover
from inference.scenes.proposal import Particles
from programs.batch import take


def split_or_merge(mover: Mover) -> None:
    old, new, prior, light = mover.now, mover.now.clone(), mover.prior, mover.traits.amplitude
    assert light is not None
    place, slots = prior.location, old.present.shape[1]
    scale = mover.traits.side / 2.5 * 10 ** torch.empty_like(mover.beta).uniform_(-0.5, 0.3)
    splits = torch.rand_like(scale) < 0.5

    def closeness(particles: Particles, rows: Tensor) -> Tensor:
        """``[R, N * N]``: the chance that a merge picks each ordered pair."""
        present = particles.present[rows]
        places = (particles.objects[..., place] / scale[:, None, None])[rows].float()
        squares = sum((each[:, :, None] - each[:, None]).square_() for each in places.unbind(2))
        pairs = present[:, :, None] & present[:, None]
        pairs.diagonal(dim1=1, dim2=2).fill_(False)
        weights = (torch.as_tensor(squares).clamp_(max=100).mul_(-0.5).exp_() * pairs).flatten(1)
        return weights / weights.sum(1, keepdim=True)

    able = torch.where(splits, old.present.any(1) & ~old.present.all(1), old.count > 1)
    rows, added, merged = (each.nonzero()[:, 0] for each in (able, able & splits, able & ~splits))
    chances, pair = closeness(old, merged), torch.zeros_like(mover.everyone)
    pair[merged] = torch.multinomial(chances, 1)[:, 0]
    first = mover.one_of(old.present).byte().argmax(1).where(splits, pair // slots)
    second = mover.one_of(~old.present).byte().argmax(1).where(splits, pair % slots)
    a, b = take(old.objects, torch.stack([first, second], 1)).unbind(1)

    # For a merge, the share and the separation are those that a split would have had to draw.
    own, other = light.of(a[:, light.column]), light.of(b[:, light.column])
    total = own.where(splits, own + other)
    share = torch.rand_like(total).where(splits, own / total)
    drawn = torch.randn_like(a[:, place]) * scale[:, None].to(a.dtype)
    gap = drawn.where(splits[:, None], a[:, place] - b[:, place])
    kept, born = a.clone(), torch.full_like(a, torch.nan).where(splits[:, None], b)
    kept[:, light.column] = light.value(total * share.where(splits, 1.0))
    kept[:, place] += torch.where(splits, 1 - share, share - 1)[:, None] * gap
    born[:, light.column] = light.value(total * (1 - share)).where(splits, b[:, light.column])
    born[:, place] = (a[:, place] - share[:, None] * gap).where(splits[:, None], b[:, place])
    others = sorted(
        set(range(len(prior.each.layout)))
        - set(prior.columns.site[[*place, light.column]].tolist())
    )
    log_forward = -(gap / scale[:, None]).square().sum(1) / 2 - (math.tau * scale.square()).log()
    if others:
        run = prior.each.run(born, old.world, "draw")
        born, log_forward = run.values, log_forward + run.log_probs[:, others].sum(1)

    changed = torch.zeros_like(old.present)
    changed[rows, first[rows]] = changed[rows, second[rows]] = True
    new.present[rows, second[rows]] = splits[rows]
    new.depth[added, second[added]] = torch.rand_like(new.depth[added, 0])
    at = torch.cat([rows, added]), torch.cat([first[rows], second[added]])
    mover.proposal.fill(new, at, torch.cat([kept[rows], born[added]]), recredit=True)

    # Everything below is for the split's direction, and changes sign for a merge.
    pair, log_reverse = (first * slots + second)[:, None], torch.zeros_like(scale)
    for some, table in ((merged, chances), (added, closeness(new, added))):
        log_reverse[some] = table.gather(1, pair[some])[:, 0].double().log()
    log_forward = log_forward - old.count.minimum(new.count).log()
    slopes = light.slope(total) / (light.slope(total * share) * light.slope(total * (1 - share)))
    correction = log_reverse - log_forward + (total * slopes).abs().log()
    credits = old.total(old.log_credit.where(changed, 0.0)) - new.total(
        new.log_credit.where(changed, 0.0)
    )
    mover.finish(new, changed, torch.where(splits, correction, -correction) + credits)
