"""Newton's method on a whole scene, for a smooth renderer whose windows are not exact.

Such a renderer's shadows and reflections tie every object to every pixel, so the best pose within
a window is not the best for the frame. Here each continuous number of the objects and the world
costs a frame or two, and each Jacobian serves several steps. A pair's potential U enters as the
squared residual ``sqrt(-2U)``, so that a step can slide along a steep wall.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes import worlds
from inference.scenes.appraisal import Appraiser, Quadratic, spans, with_prior
from inference.scenes.scoring import Hypotheses, Scorer, View
from inference.scenes.sliding import slide
from inference.scenes.traits import traits_of
from inference.scenes.widths import factor, invert
from programs.batch import Scenes
from programs.columns import Columns

_MOST_VALUES = 2**26  # in a Jacobian
_WORLD_STEP = 0.2  # of a world site's spread, before the zoom
_STEPS = 4  # for each Jacobian
_SEARCH_SOFTNESS = 3.0
_HOPELESS = 8.0  # noise scales
_DETOURS = 5
_SMALL = 0.3  # nats
_MOST_FINISHES = 5


@dataclass(frozen=True)
class Pass:
    """One Jacobian, and the steps that are taken with it."""

    #: How many times wider the noise is taken to be. Wide noise has fewer local optima.
    softness: float
    zoom: float  #: the length of the finite differences, as a share of the usual one
    #: 1 or -1 for one-sided differences, or 0 for central ones. Where sites trade off against one
    #: another the error of one-sided ones is magnified, so their steps are damped.
    side: int
    caution: float  #: from 0 for the likelihood's curvature to 1 for its least-squares weights
    enough: float  #: the gain, in nats, below which there is no need of another pass

    @property
    def damping(self) -> float:
        return 0.01 * abs(self.side)


FROM_AFAR = Pass(8, 0.5, 1, 0.7, 0), Pass(3, 0.25, -1, 0.5, 600), Pass(2, 0.12, 1, 0.4, 0)
NEARBY = Pass(2, 0.12, -1, 0.4, 600), Pass(2, 0.12, 1, 0.4, 0)
_CLOSELY, _EXACTLY = Pass(1, 0.08, -1, 0.2, 0), Pass(1, 0.08, 0, 0.15, 3)
_WIDTHS = 3.0  # a central difference, in standard deviations


def applies(scorer: Scorer) -> bool:
    prior, traits = scorer.prior, traits_of(scorer)
    numbers = prior.slots * len(traits.free) + prior.world.layout.width
    inexact = scorer.windowed is not None and not scorer.exact
    return inexact and traits.smooth and numbers * scorer.pixels[0].numel() <= _MOST_VALUES


def search_softness(scorer: Scorer) -> float:
    """Labels are compared before poses are exact, so a search allows for more of the renderer's
    error than the likelihood does. Noise that is real, or inferred, is left as it is."""
    return _SEARCH_SOFTNESS if _stands_for_error(scorer) else 1.0


def _stands_for_error(scorer: Scorer) -> bool:
    return scorer.likelihood.tolerance > 0 and scorer.ladder.rungs == 1 and applies(scorer)


def hopeless(scorer: Scorer, view: View) -> Tensor:
    """``[B]``: whether most of a fitted frame is still so far off that no object would help."""
    far = view.masked((view.observed - view.mean).abs()) > _HOPELESS * scorer.ladder.lowest
    seen = view.masked(torch.ones_like(view.mean)).sum((1, 2, 3))
    return (2 * far.sum((1, 2, 3)) > seen) & _stands_for_error(scorer)


@dataclass
class Walls:
    """The prior on a stencil round one shift, and the potentials' strains there."""

    shift: Tensor
    points: Tensor
    log_prior: Tensor
    columns: Columns
    strain: Tensor  #: ``[pairs]``
    slopes: Tensor  #: ``[F, pairs]``

    def with_prior(self, gradient: Tensor, precision: Tensor) -> Quadratic:
        return with_prior(gradient, precision, self.points, self.log_prior, self.columns)

    def add_to(self, gradient: Tensor, precision: Tensor, shift: Tensor) -> Quadratic:
        """A likelihood's quadratic at ``shift``, with the prior and the potentials."""
        whole, gap = self.with_prior(gradient, precision), shift - self.shift
        strain = (self.strain + gap @ self.slopes).nan_to_num(0, 0, 0).clamp(min=0)
        slopes = self.slopes * (strain > 0)
        whole.gradient -= (whole.precision - precision) @ gap + slopes @ strain
        whole.precision += slopes @ slopes.T
        return whole


class Tangent:
    """One scene's frame, and its slopes in the present objects' columns and then the world's.

    Args:
        precision: A nearby estimate. Differences are then taken along the posterior's own axes,
            since the slope along a ridge is lost in the errors of the slopes across it.
    """

    def __init__(
        self, appraiser: Appraiser, scene: Hypotheses, how: Pass, precision: Tensor | None = None
    ) -> None:
        self.appraiser, self.scorer, self.scene, self.how = appraiser, appraiser.scorer, scene, how
        prior, self.slots = appraiser.prior, scene.present[0].nonzero()[:, 0]
        self.columns = _joined([prior.columns] * len(self.slots) + [prior.world_columns])
        self.origin = torch.cat([scene.objects[0, self.slots].flatten(), scene.world[0]])
        own_steps = appraiser.traits.steps.repeat(len(self.slots))
        world_steps = _WORLD_STEP * prior.world_columns.spread[~prior.world_columns.discrete]
        self.steps = steps = how.zoom * torch.cat([own_steps, world_steps]).double()
        self.split = len(own_steps)
        versions, self.walls = self._walls_at(steps * 0)
        up, down = (each[0] / steps for each in spans(self.walls.points, self.columns))
        directions = steps.diag()
        if precision is not None:
            roomy, directions = self._axes(precision)
            versions = self.vary(torch.cat([steps[None] * 0, directions, -directions]))[0]
            up, down = up.masked_fill(roomy, 1.0), down.masked_fill(roomy, 1.0)

        # A difference turns round at the edge of the support.
        ahead = up * (1 + how.side / 2) >= down * (1 - how.side / 2)
        rows, span = 1 + torch.arange(len(steps), device=steps.device), up.where(ahead, -down)
        self.view = self._view(versions[:1])
        frame = self.view.mean.flatten()
        self.changes = self._view(versions[rows + len(steps) * ~ahead]).mean.flatten(1).sub_(frame)
        if not how.side and (live := self.changes.any(1)).any():
            opposite = self._view(versions[(rows + len(steps) * ahead)[live]]).mean.flatten(1)
            self.changes.index_add_(0, live.nonzero()[:, 0], opposite.sub_(frame), alpha=-1)
            span = span + down.where(ahead, -up)
        #: Turns the frame's ``changes`` into its slope in each column.
        self.per_unit = directions.inverse() * span.reciprocal().nan_to_num(0, 0, 0)

    def _axes(self, precision: Tensor) -> tuple[Tensor, Tensor]:
        """The columns that pixels inform and no edge of the support is near, and one direction for
        each column: a few standard deviations along an axis for those, its step for the rest."""
        reach = _WIDTHS * invert(precision).diagonal().sqrt()
        versions = self.vary(torch.cat([reach[None] * 0, reach.diag(), -reach.diag()]))[0]
        room = torch.minimum(*spans(self._points(versions), self.columns))[0]
        period = self.columns.period[~self.columns.discrete]
        roomy = (room > 0.99 * reach) & ~((period > 0) & (reach > period / 4))
        directions, index = self.steps.diag(), roomy.nonzero()
        directions[index, index.T] = _WIDTHS * factor(invert(precision[index, index.T])).T
        return roomy, directions

    def _points(self, versions: Scenes) -> Tensor:
        return torch.cat([versions.objects[:, self.slots].flatten(1), versions.world], 1)[None]

    def vary(self, shifts: Tensor) -> tuple[Scenes, Tensor]:
        values = self.origin.repeat(len(shifts), 1)
        values[:, ~self.columns.discrete] += shifts.to(values.dtype)
        shape = len(shifts), len(self.slots), self.scene.objects.shape[2]
        objects, world = values.tensor_split([shape[1] * shape[2]], 1)
        return worlds.vary(self.appraiser, self.scene, objects.reshape(shape), world)

    def _view(self, scenes: Scenes) -> View:
        with self.scorer.softened(self.how.softness):
            return self.scorer.view(scenes, self.scene.image.expand(len(scenes)))

    def _strains(self, scenes: Scenes) -> Tensor:
        """``[T, pairs]``: ``sqrt(-2U)`` for each pair of objects."""
        order = self.slots[self.scene.depth[0, self.slots].argsort()]
        pairs = torch.triu_indices(len(order), len(order), 1, device=order.device)
        lower, upper = (scenes.objects[:, order[each]] for each in pairs)
        if not (interaction := self.appraiser.prior.interaction):
            return lower[:, :0, 0].double()
        potentials = interaction(lower.flatten(0, 1), upper.flatten(0, 1))
        return (-2 * potentials).sqrt().view(lower.shape[:2])

    def gradient(self, view: View) -> Tensor:
        return (self.per_unit @ (self.changes @ self.scorer.slopes(view)[0].flatten()).double())[
            None
        ]

    def precision(self, view: View, caution: float) -> Tensor:
        """The likelihood's, with as much more caution as it takes to be positive definite."""
        weight, curvature = self.scorer.weights(view), self.scorer.curvatures(view)
        while True:
            blend = curvature.lerp(weight, caution).flatten()
            parts = zip(self.changes.split(4096, 1), blend.split(4096))
            precision = torch.stack([(part * own) @ part.T for part, own in parts]).double().sum(0)
            precision = self.per_unit @ precision @ self.per_unit.T
            whole = self.walls.with_prior(precision[:1] * 0, precision[None]).precision
            if caution == 1 or not torch.linalg.cholesky_ex(whole)[1].any():
                return precision[None]
            caution = min(2 * caution + 0.05, 1.0)

    def _walls_at(self, shift: Tensor) -> tuple[Scenes, Walls]:
        nudges = torch.cat([shift[None] * 0, self.steps.diag(), -self.steps.diag()])
        versions, log_prior = self.vary(shift + nudges)
        points = self._points(versions)
        strains, span = self._strains(versions), torch.add(*spans(points, self.columns))
        slopes = (torch.sub(*strains[1:].tensor_split(2)) / span.T).nan_to_num(0, 0, 0)
        return versions, Walls(shift, points, log_prior[None], self.columns, strains[0], slopes)

    def _log_prior(self, shifts: Tensor) -> tuple[Scenes, Tensor]:
        versions, log_prior = self.vary(shifts)
        return versions, log_prior - self._strains(versions).square().sum(1) / 2

    def _step(self, gradient: Tensor, precision: Tensor, shift: Tensor) -> tuple[Tensor, float]:
        """From ``shift`` to the best point under the likelihood's quadratic, and what that gains.

        A wall has no slope until it is touched. Central passes go to meet it, which costs no
        rendering, and then set out again.
        """
        damped = precision + self.how.damping * precision[0].diag().diag()
        step, total = torch.zeros_like(shift), 0.0
        for _ in range(_DETOURS):
            pull = gradient - damped @ step
            quadratic = self.walls.add_to(pull, damped, shift + step)
            more = quadratic.step()[0]
            hoped = float(more @ quadratic.gradient[0]) / 2
            if self.how.side or not hoped > _SMALL:
                return step + more, total + hoped
            tries = more * more.new_tensor([0, 0.03, 0.08, 0.15, 0.25, 0.4, 0.6, 0.8, 1])[:, None]
            scores = self._log_prior(shift + step + tries)[1]
            scores += ((pull - tries @ damped[0] / 2) * tries).sum(1)
            best = int(scores[1:].argmax()) + 1
            gain = float(scores[best] - scores[0])
            step, total = step + tries[best], total + gain
            if gain > 0.9 * hoped:
                break
            self.walls = self._walls_at(shift + step)[1]
        return step, total

    def descend(self) -> tuple[Hypotheses, float, View]:
        """Some Newton steps: the scene after them, the nats that it gained, and its frame."""
        view, best, small = self.view, None, 10 * _SMALL if self.how.side else _SMALL
        log_prior = self.walls.log_prior[0, 0] - self.walls.strain.square().sum() / 2
        start = score = float(self.scorer.log_likelihood(view) + log_prior)
        shift = last = torch.zeros_like(self.steps)
        for turn in range(_STEPS):
            if turn % 2 == 0:
                precision = self.precision(view, self.how.caution)
            step, hoped = self._step(self.gradient(view), precision, shift)
            if not hoped > small:
                break
            boldest = 2 * step + last if turn else 4 * step
            tries = shift + torch.stack([0.3 * step, step, 2 * step, boldest])
            versions, scores = self._log_prior(tries)
            views = self._view(versions)
            scores += self.scorer.log_likelihood(views)
            index = int(scores.argmax())
            if not (gain := float(scores[index]) - score) > 0:
                break
            last, shift, score = tries[index] - shift, tries[index], float(scores[index])
            view, best = views[index : index + 1], versions[index : index + 1]
            if gain < max(small, 0.03 * abs(self.how.side) * (score - start)):
                break
        scene = self.scene if best is None else worlds.adopt(self.appraiser, self.scene, best)
        return scene, min(score - start, 1e9) if best else 0.0, view


def fit(
    appraiser: Appraiser, scene: Hypotheses, passes: tuple[Pass, ...]
) -> tuple[Hypotheses, float]:
    """The scene near an optimum, and the nats that it gained."""
    total = 0.0
    for how in passes:
        scene, gain, _ = Tangent(appraiser, scene, how).descend()
        total += gain
        if gain < how.enough:
            break
    return scene, total


def finish(appraiser: Appraiser, scene: Hypotheses) -> tuple[Hypotheses, worlds.Joint]:
    """The scene at its optimum to within the posterior's width, and the quadratic there."""
    precision = None
    for how in (_CLOSELY, *[_EXACTLY] * _MOST_FINISHES):
        tangent = Tangent(appraiser, scene, how, precision)
        scene, gain, view = tangent.descend()
        own = tangent.gradient(view), tangent.precision(view, 0.03 if how is _EXACTLY else 0.2)
        whole = tangent.walls.with_prior(*own)
        precision = whole.precision[0]
        joint = worlds.Joint(whole, tangent.slots, tangent.split, Quadratic(*own, whole.pinned))
        if hopeless(appraiser.scorer, view).all():
            break
        if (elsewhere := slide(appraiser, scene, joint)) is not None:
            scene = elsewhere
        elif gain < how.enough:
            break
    return scene, joint


def _joined(parts: list[Columns]) -> Columns:
    names = "discrete", "period", "site", "typical", "spread"
    values = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return Columns(**values, options={})
