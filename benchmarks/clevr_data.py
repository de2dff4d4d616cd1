"""Real CLEVR images with their annotations, in the ray tracer's terms.

A folder holds ``images/`` and the official ``scenes.json``. Its scenes alternate between halves:
``fitting``, on which constants and settings are chosen, and ``held-out``, on which they are judged.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from scipy.optimize import least_squares

from renderers import Record
from renderers.files import images
from renderers.raytracing import studio
from renderers.raytracing.tracer import RayTracer

HALVES = {"fitting": slice(0, None, 2), "held-out": slice(1, None, 2), "all": slice(None)}
LABELS = {
    "shape": studio.SHAPES,
    "size": tuple(studio.RADII),
    "color": tuple(studio.COLORS),
    "material": studio.MATERIALS,
}


@dataclass
class Example:
    path: Path
    annotation: dict

    def pixels(self, size=(240, 160)):
        planes = images.read(self.path).scaled()[:3]
        return images.Letterbox(planes.shape[:0:-1], size).fit(planes)

    def objects(self):
        things = self.annotation["objects"]
        sites = {
            name: torch.tensor([labels.index(each[name]) for each in things])
            for name, labels in LABELS.items()
        }
        # The generator draws degrees, and then applies them as radians.
        rotation = torch.tensor([math.degrees(each["rotation"]) % 90 for each in things])
        position = torch.tensor([each["3d_coords"][:2] for each in things])
        return Record(sites | {"rotation": rotation, "position": position})

    def camera(self):
        """The files leave the camera out, but each object's pixel and depth determine it."""
        things = self.annotation["objects"]
        centres, marks = (
            torch.tensor([each[key] for each in things], dtype=torch.float64)
            for key in ("3d_coords", "pixel_coords")
        )
        objects, tracer = self.objects(), RayTracer((480, 320))

        def errors(camera):
            camera = torch.from_numpy(camera)
            pixels = tracer.locate(objects, Record({"camera": camera}))
            depth = (camera - centres) @ camera / camera.norm()
            # Pixels are rounded, to 0.29 RMS, and depths are good to 0.0002.
            return torch.cat(
                [(pixels - marks[:, :2]).flatten() / 0.29, (depth - marks[:, 2]) / 2e-4]
            )

        return torch.from_numpy(least_squares(errors, studio.CAMERA, diff_step=1e-4).x).float()


def load(folder, half="all"):
    scenes = json.loads((Path(folder) / "scenes.json").read_text())["scenes"]
    return [Example(Path(folder) / "images" / each["image_filename"], each) for each in scenes][
        HALVES[half]
    ]
