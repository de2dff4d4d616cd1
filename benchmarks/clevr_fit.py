"""Fits the ray tracer's constants to half of a folder of real CLEVR images; reports on both halves.

    python -m benchmarks.clevr_fit FOLDER                   # the shipped constants' error
    python -m benchmarks.clevr_fit FOLDER --rounds 8 --write  # refit, starting from them

Objects and cameras come from the annotations. CLEVR does not record its lamps, so each image's nine
lamp offsets are fitted too, and are eliminated from the constants' Gauss-Newton step.
"""

import argparse
import json

import numpy as np
import torch

from benchmarks import clevr_data
from renderers import Record
from renderers.files.images import to_image
from renderers.raytracing.studio import FITTED, LOOK_FILE
from renderers.raytracing.tracer import RayTracer

SOFTNESS = 2 / 255  # residuals beyond this count linearly
LAMP_STEP, LAMP_PRECISION = 0.03, 0.003


class Shot:
    """One real image, and the lamps that best explain it so far."""

    def __init__(self, example):
        self.pixels, self.objects, self.camera = (
            example.pixels(),
            example.objects(),
            example.camera(),
        )
        self.lamps = torch.zeros(9)
        # With no colour bleeding, only an object's own pixels depend on its colour.
        plain = RayTracer(bleed=[0, 0])
        recolored = Record(vars(self.objects) | {"color": (self.objects.color + 1) % 8})
        change = self.render(plain) - self.render(plain, objects=recolored)
        self.on_objects = change[0].abs().amax(0) > 0

    def render(self, tracer, lamps=None, objects=None):
        lamps = self.lamps[None] if lamps is None else lamps
        objects = objects or self.objects
        batch = Record(
            {name: objects[name].expand(len(lamps), *objects[name].shape) for name in objects}
        )
        world = Record({"camera": self.camera.expand(len(lamps), 3), "lamps": lamps.view(-1, 3, 3)})
        return tracer(batch, torch.ones_like(batch.shape, dtype=torch.bool), world)

    def cost(self, tracer):
        residual = (self.pixels - self.render(tracer)[0]) / SOFTNESS
        return float((1 + residual.square()).sqrt().sum())

    def normal_equations(self, tracer, nudged=()):
        """For the lamps, and then for the step that each of the nudged tracers takes."""
        frames = self.render(tracer, self.lamps + LAMP_STEP * torch.eye(10)[:, 1:])
        frames = torch.cat([frames, *(self.render(each) for each in nudged)]).flatten(1)
        residual = self.pixels.flatten() - frames[0]
        root = (1 + (residual / SOFTNESS).square()).pow(-0.25)
        slopes = frames[1:].sub_(frames[0]).mul_(root)
        slopes[:9] /= LAMP_STEP
        matrix, vector = (slopes @ slopes.T).double(), (slopes @ (residual * root)).double()
        matrix[:9, :9] += LAMP_PRECISION * torch.eye(9)
        vector[:9] -= LAMP_PRECISION * self.lamps
        return matrix, vector

    def fit_lamps(self, tracer, steps):
        for _ in range(steps):
            step = torch.linalg.solve(*self.normal_equations(tracer)).float()
            self.lamps = (self.lamps + 1.3 * step.clamp(-0.5, 0.5)).clamp(-1, 1)


def tracer_for(values):
    sizes = np.cumsum([np.size(value) for value in FITTED.values()])
    parts = zip(FITTED.items(), np.split(values, sizes[:-1]))
    return RayTracer(
        **{name: part.reshape(np.shape(old)).round(5).tolist() for (name, old), part in parts}
    )


def improve(shots, values):
    """One damped Gauss-Newton step on the constants."""
    steps = 0.02 * np.maximum(np.abs(values), 0.1)
    tracer, nudged = tracer_for(values), [tracer_for(values + shift) for shift in np.diag(steps)]
    matrix, vector = 0, 0
    for shot in shots:
        h, g = shot.normal_equations(tracer, nudged)
        through_lamps = torch.linalg.solve(h[:9, :9], h[:9, 9:]).T
        matrix += h[9:, 9:] - through_lamps @ h[:9, 9:]
        vector += g[9:] - through_lamps @ g[:9]

    def after(values):
        tracer, before = tracer_for(values), [shot.lamps for shot in shots]
        for shot in shots:
            shot.fit_lamps(tracer, 1)
        result = sum(shot.cost(tracer) for shot in shots), values, [shot.lamps for shot in shots]
        for shot, lamps in zip(shots, before):
            shot.lamps = lamps
        return result

    tries = [
        after(
            values
            + stretch
            * steps
            * torch.linalg.solve(matrix + damping * torch.eye(len(values)), vector).numpy()
        )
        for damping, stretch in ((1e-3, 1.0), (1e-4, 1.5), (1e-2, 1.5))
    ]
    _, values, lamps = min(tries, key=lambda each: each[0])
    for shot, each in zip(shots, lamps):
        shot.lamps = each
    return values


def report(name, shots, tracer):
    errors = torch.stack([255 * (shot.pixels - shot.render(tracer)[0]) for shot in shots])
    squares, on_objects = errors.square().mean(1), torch.stack([shot.on_objects for shot in shots])
    print(
        f"{name}, {len(shots)} images: RMS {squares.mean().sqrt():.2f}/255, "
        f"on objects {squares[on_objects].mean().sqrt():.2f}, "
        f"on the floor {squares[~on_objects].mean().sqrt():.2f}, "
        f"median absolute {errors.abs().median():.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=0, help="Gauss-Newton steps on the constants")
    parser.add_argument("--write", action="store_true", help="replace the shipped constants")
    parser.add_argument("--halves", nargs="+", default=["fitting", "held-out"], help="to report on")
    parser.add_argument("--figure", help="a PNG of real images, renderings and their difference ×4")
    options = parser.parse_args()

    values = np.concatenate([np.ravel(value) for value in FITTED.values()]).astype(float)
    for half in dict.fromkeys(["fitting"] * bool(options.rounds) + options.halves):
        shots, tracer = (
            [Shot(each) for each in clevr_data.load(options.folder, half)],
            tracer_for(values),
        )
        for shot in shots:
            shot.fit_lamps(tracer, 8)
        report(half, shots, tracer)
        for _ in range(options.rounds * (half == "fitting")):
            values = improve(shots, values)
            tracer = tracer_for(values)
            report(half, shots, tracer)
    if options.write:
        lines = [f'  "{name}": {json.dumps(value)}' for name, value in tracer.constants.items()]
        LOOK_FILE.write_text('{"format": 1, "constants": {\n' + ",\n".join(lines) + "\n}}\n")
    if options.figure:
        real = torch.cat([shot.pixels for shot in shots[:4]], 2)
        ours = torch.cat([shot.render(tracer)[0] for shot in shots[:4]], 2)
        to_image(torch.cat([real, ours, 0.5 + 4 * (real - ours)], 1)).save(options.figure)


if __name__ == "__main__":
    main()
