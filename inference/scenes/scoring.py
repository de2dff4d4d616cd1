"""The log likelihood of many scenes against their images, by whole frames or by windows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.scenes import smearing
from inference.scenes.observations import Observation
from programs.batch import Scenes, take
from programs.context import default_device
from programs.likelihoods import Given
from programs.scene import Scene, check_frames
from renderers import Windowed, Windows
from renderers.hashing import first_of_each, hash_rows
from renderers.record import select
from renderers.windowed import crop


@dataclass
class Hypotheses(Scenes):
    """Scenes that each try to explain one image."""

    boxes: Tensor  #: ``[P, N, 4]``: the part of the frame that each object touches
    image: Tensor  #: ``[P]``

    def near(self, rows: Tensor, box: Tensor, without: Tensor) -> "Hypotheses":
        """Scene ``rows[r]`` with the objects that touch ``box[r]``, less slot ``without[r]``."""
        slots = torch.arange(self.present.shape[1], device=rows.device)
        close = (
            self.present[rows]
            & overlap(self.boxes[rows], box[:, None])
            & (slots != without[:, None])
        )
        most = int(close.sum(1).max()) if len(rows) else 0
        most = max(most, int((without < 0).any()))  # a renderer needs a slot, if only an empty one
        kept = (rows[:, None], close.byte().topk(most, sorted=False).indices)
        return Hypotheses(
            self.objects[kept],
            close.gather(1, kept[1]),
            self.depth[kept],
            self.world[rows],
            self.noise[rows],
            self.boxes[kept],
            self.image[rows],
        )

    def lineup(
        self, objects: Tensor, present: Tensor, depth: Tensor, boxes: Tensor
    ) -> "Hypotheses":
        """T copies of each scene, with one of ``objects[r]``, ``[R, T, D]``, added to each."""
        size = objects.shape[1]

        def beside(new: Tensor, old: Tensor) -> Tensor:
            old = old[:, None].expand(-1, size, *old.shape[1:])
            return torch.cat([new[:, :, None], old], 2).flatten(0, 1)

        return Hypotheses(
            beside(objects, self.objects),
            beside(present, self.present),
            beside(depth.expand_as(present), self.depth),
            self.world.repeat_interleave(size, 0),
            self.noise.repeat_interleave(size),
            beside(boxes, self.boxes),
            self.image.repeat_interleave(size),
        )


def overlap(a: Tensor, b: Tensor) -> Tensor:
    return (
        (a[..., 0] < b[..., 2])
        & (b[..., 0] < a[..., 2])
        & (a[..., 1] < b[..., 3])
        & (b[..., 1] < a[..., 3])
    )


def union(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)


def enclose(boxes: Tensor, counted: Tensor) -> Tensor:
    """``[R, 4]``: the box round each row's counted boxes that are not empty."""
    idle = ~counted[..., None] | (boxes[..., 2:] <= boxes[..., :2]).any(-1, keepdim=True)
    high = boxes[..., 2:].masked_fill(idle, 0).amax(1)
    return torch.cat([boxes[..., :2].masked_fill(idle, 2**30).amin(1).minimum(high), high], 1)


@dataclass
class View:
    """Rendered windows, beside the observed pixels that they are to explain."""

    mean: Tensor
    observed: Tensor
    seen: Tensor | None
    given: Given
    corner: Tensor  #: ``[R, 2]``: the (x, y) of each window's top left pixel

    def __getitem__(self, rows: Tensor | slice) -> "View":
        given = self.given
        given = Given(given.scale[rows], given.step, given.world and select(given.world, rows))
        seen = None if self.seen is None else self.seen[rows]
        return View(self.mean[rows], self.observed[rows], seen, given, self.corner[rows])

    def masked(self, values: Tensor) -> Tensor:
        return values if self.seen is None else values.where(self.seen, 0.0)


class Scorer:
    """Scores hypotheses about a batch of images, which share their quantisation."""

    def __init__(self, scene: Scene, observations: list[Observation], device: torch.device) -> None:
        self.scene, self.prior, self.device = scene, scene.prior(device), device
        self.likelihood, self.step = scene.likelihood, observations[0].step
        self.ladder = scene.ladder(self.step)
        self.pixels = torch.stack([each.pixels for each in observations]).to(device)
        self.seen = None
        if any(each.seen is not None for each in observations):
            everything = torch.ones_like(observations[0].pixels[:1], dtype=torch.bool)
            masks = [everything if each.seen is None else each.seen for each in observations]
            self.seen = torch.stack(masks).to(device)
        self.stretch = self.slack = None
        if any(smeared := [smearing.is_smeared(scene, each) for each in observations]):
            pixels = self.pixels * self.pixels.new_tensor(smeared).view(-1, 1, 1, 1)
            self.stretch, self.slack = smearing.stretch(pixels), smearing.slack(pixels)
        # Censoring is costly, and changes nothing where no pixel is clipped.
        low, high = self.pixels.aminmax()
        self.censoring = self.step if low < self.step / 2 or high > 1 - self.step / 2 else 0.0
        constant = self.likelihood.constant(self.pixels).double().expand_as(self.pixels)
        self.constant = (constant if self.seen is None else constant * self.seen).sum((1, 2, 3))
        self.channels, self.height, self.width = scene.shape
        self.frame = torch.tensor([0, 0, self.width, self.height], device=device)
        renderer = scene.renderer
        self.windowed = (
            renderer if isinstance(renderer, Windowed) and self.likelihood.local else None
        )
        #: Whether a window gives the exact change in the log likelihood.
        self.exact = self.windowed is not None and self.windowed.exact
        self.ordered = getattr(renderer, "ordered", True)
        self.softness = 1.0
        #: Pixel values in one chunk. On a CPU, a chunk that fits the cache is several times faster.
        self.budget = 2**18 if device.type == "cpu" else 2**25
        if self.windowed is not None and not self.exact:  # rendering outweighs memory traffic
            self.budget = max(self.budget, 2**20)

    def boxes(self, objects: Tensor, world: Tensor) -> Tensor:
        if self.windowed is None or not len(objects):
            return self.frame.expand(len(objects), 4)
        with default_device(self.device):
            records = self.prior.each.layout.unpack(objects), self.prior.world_record(world)
            return self.windowed.boxes(*records).clamp(min=0).minimum(self.frame[2:].repeat(2))

    def hypotheses(self, scenes: Scenes, image: Tensor, boxed: Tensor | None = None) -> Hypotheses:
        """The scenes with boxes for the slots that are ``boxed``, by default the present ones."""
        rows, slots = (scenes.present if boxed is None else boxed).nonzero(as_tuple=True)
        boxes = image.new_zeros(*scenes.present.shape, 4)
        boxes[rows, slots] = self.boxes(scenes.objects[rows, slots], scenes.world[rows])
        parts = scenes.objects, scenes.present, scenes.depth, scenes.world, scenes.noise
        return Hypotheses(*parts, boxes, image)

    def view(self, scenes: Scenes, image: Tensor, box: Tensor | None = None) -> View:
        """Whole frames, or windows of one size that cover the boxes."""
        height, width, corner = self.height, self.width, image.new_zeros(len(image), 2)
        if box is None or self.windowed is None:
            mean = self.scene.render(scenes)
        else:
            size = (box[:, 2:] - box[:, :2]).amax(0).clamp(min=1)
            corner, (width, height) = box[:, :2].minimum(self.frame[2:] - size), size.tolist()
            order = scenes.paint_order()
            first, index = first_of_each(hash_rows(scenes.world))
            objects = self.prior.each.layout.unpack(take(scenes.objects, order))
            worlds = self.prior.world_record(scenes.world[first])
            windows = Windows(
                objects, take(scenes.present, order), worlds, index, corner, height, width
            )
            with default_device(self.device):
                mean = self.windowed.paint(windows)
        observed = crop(self.pixels, image, corner, height, width)
        seen = None if self.seen is None else crop(self.seen, image, corner, height, width)
        given = self.given(scenes, image, corner, (height, width))
        return View(check_frames(mean), observed, seen, given, corner)

    def given(self, scenes: Scenes, image: Tensor, corner: Tensor, size: tuple[int, int]) -> Given:
        given = self.scene.given(scenes, self.censoring)
        if self.softness != 1:
            given.scale = given.scale * self.softness
        if self.stretch is not None:
            given.scale = given.scale * crop(self.stretch, image, corner, *size)
        return given

    @contextmanager
    def softened(self, softness: float) -> Iterator[None]:
        """Take the noise to be this many times wider, which leaves a search fewer local optima."""
        before, self.softness = self.softness, softness
        try:
            yield
        finally:
            self.softness = before

    def log_likelihood(self, view: View) -> Tensor:
        with default_device(self.device):
            terms = self.likelihood.log_prob(view.observed, view.mean, view.given)
        return view.masked(terms).sum((1, 2, 3), dtype=torch.float64)

    def slopes(self, view: View) -> tuple[Tensor, Tensor]:
        """Each pixel's pull on its mean, and its weight."""
        with default_device(self.device):
            slope = self.likelihood.slope(view.observed, view.mean, view.given)
        return view.masked(slope.float()), self.weights(view)

    def weights(self, view: View) -> Tensor:
        """Each pixel's weight in a least-squares step."""
        with default_device(self.device):
            return view.masked(self.likelihood.weight(view.observed, view.mean, view.given).float())

    def curvatures(self, view: View) -> Tensor:
        with default_device(self.device):
            values = self.likelihood.curvature(view.observed, view.mean, view.given)
        return view.masked(values.float())

    def chunks(self, box: Tensor, copies: int = 1) -> Iterator[Tensor]:
        """Rows in groups whose windows have about the same size, and fit the budget together."""
        sizes = (box[:, 2:] - box[:, :2]).clamp(min=1)
        order = sizes.amax(1).argsort(descending=True)
        sizes, start = sizes[order], 0
        while start < len(order):
            area = int(sizes[start:].amax(0).prod()) * self.channels * copies
            count = max(self.budget // area, 1)
            yield order[start : start + count]
            start += count

    def score(self, scenes: Scenes, image: Tensor) -> Tensor:
        """``[P]``: the log likelihood of each whole frame. Equal scenes are rendered once."""
        if not len(image):
            return self.constant[:0]
        order = scenes.paint_order()
        present = take(scenes.present, order)
        objects = take(scenes.objects, order).where(present[..., None], 0.0).flatten(1)
        rest = torch.cat([present, image[:, None], scenes.noise[:, None], scenes.world], 1)
        first, inverse = first_of_each(hash_rows(torch.cat([objects, rest], 1)))
        parts = [
            self.log_likelihood(self.view(scenes[rows], image[rows]))
            for rows in first.split(max(self.budget // self.pixels[0].numel(), 1))
        ]
        return torch.cat(parts)[inverse] + self.constant[image]

    def compare(self, lineup: Hypotheses, box: Tensor) -> Tensor:
        """``[R, T]``: the log likelihoods of R groups of T scenes that differ only inside ``box``.

        Each group's values share an unknown constant, so only their differences mean anything.
        """
        if self.windowed is None:
            return self.score(lineup, lineup.image).view(len(box), -1)
        result = self.constant.new_zeros(len(box), len(lineup) // len(box))
        for rows, view in self.views(lineup, box):
            result[rows] = self.log_likelihood(view).view(len(rows), -1)
        return result

    def gains(
        self, around: Hypotheses, objects: Tensor, possible: Tensor, depth: Tensor, boxes: Tensor
    ) -> Tensor:
        """``[R, T]``: what each possible one of ``objects[r]`` would add to scene r, by itself."""
        index = torch.arange(-1, objects.shape[1], device=self.device)
        present = possible[:, index] & (index >= 0)  # each group starts with the scene as it is
        lineup = around.lineup(objects[:, index], present, depth[:, None], boxes[:, index])
        scores = self.compare(lineup, enclose(boxes, possible))
        return scores[:, 1:] - scores[:, :1]

    def views(
        self, lineup: Hypotheses, box: Tensor, together: bool = False
    ) -> Iterator[tuple[Tensor, View]]:
        """Some of the groups at a time, or all ``together``, with their scenes' windows."""
        size = len(lineup) // len(box)
        within = torch.arange(size, device=self.device)
        everything = [torch.arange(len(box), device=self.device)]
        for rows in everything if together else self.chunks(box, size):
            scenes = lineup[(rows[:, None] * size + within).flatten()]
            yield rows, self.view(scenes, scenes.image, box[rows].repeat_interleave(size, 0))
