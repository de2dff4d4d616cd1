"""The ICSA paper's occlusion study: a small object passes behind a large one.

Its labels' probabilities spread as it disappears, and sharpen when it comes out. The frames have
camera noise, since in a clean one even a hidden object is given away by its shadow and its glow.
Each point is the mean over four draws of that noise.

    python examples/occlusion.py
    python examples/occlusion.py --real FOLDER    # and the paper's own 4:3 renders
"""

import pyro
import torch
from _options import parse
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import inference
import programs
from programs import tabletop
from renderers import Record
from renderers.files.images import to_image
from renderers.raytracing import studio
from unrender.figures import explain

options = parse(__doc__.splitlines()[0], real="a folder of Blender renders to run on as well")
NOISE = 0.04
TRUTH = {"shape": "cylinder", "color": "green", "material": "metal"}
RIGHT, BEHIND = torch.tensor([[0.65631, 0.75449], [-0.75449, 0.65631]])

pair = tabletop.build(programs.Gaussian(NOISE), count=2, max_objects=2, interaction=None)


def frame(offset):
    """A large blue cube, and the small cylinder behind it and ``offset`` to its right."""
    objects = Record({
        "shape": torch.tensor([studio.CUBE, studio.CYLINDER]),
        "size": torch.tensor([1, 0]),
        "color": torch.tensor([2, 3]),
        "material": torch.tensor([0, 1]),
        "rotation": torch.tensor([49.0, 0.0]),
        "position": torch.stack([0 * RIGHT, 1.35 * BEHIND + offset * RIGHT]),
    })  # fmt: skip
    world = Record({"camera": torch.tensor(studio.CAMERA), "lamps": torch.zeros(3, 3)})
    clean = pair.renderer(objects, torch.ones(2, dtype=torch.bool), world)
    return clean + NOISE * torch.randn_like(clean)


def beliefs(posterior):
    """The probability of each true label, for whichever object is not the cube."""
    things, weights = posterior.particles.objects, posterior.weights.flatten()
    sites = pair.prior(things.device).each.layout.unpack(things[:, :2])
    other = sites.position.norm(dim=2).argmax(1, keepdim=True)
    lists = {"shape": studio.SHAPES, "color": list(studio.COLORS), "material": studio.MATERIALS}
    return {
        name: float(weights[sites[name].gather(1, other)[:, 0] == lists[name].index(label)].sum())
        for name, label in TRUTH.items()
    }


pyro.set_rng_seed(0)
offsets, draws = ([1.2], 1) if options.quick else ([-1.2, -0.55, -0.3, 0.0, 0.3, 0.55, 1.2], 4)
frames, found = [frame(offset) for offset in offsets], []
for offset in offsets:
    each = [beliefs(inference.smc(pair, frame(offset))) for _ in range(draws)]
    found.append({name: sum(belief[name] for belief in each) / draws for name in TRUTH})
    print(
        f"offset {offset:+.2f}:",
        ", ".join(f"{TRUTH[k]} {p:.2f}" for k, p in found[-1].items()),
        flush=True,
    )

figure = Figure((9, 3.6), layout="constrained")
strip, chart = figure.subplots(2, 1, height_ratios=[1, 2])
strip.imshow(to_image(torch.cat([image[:, 28:100, 72:168] for image in frames], 2)))
strip.set_axis_off()
for (name, label), chance, ink in zip(TRUTH.items(), (1 / 3, 1 / 8, 1 / 2), ("C0", "C2", "C7")):
    chart.plot([each[name] for each in found], "o-", color=ink, label=f"P({label})")
    chart.axhline(chance, color=ink, linestyle=":", linewidth=1)
chart.set(xlim=(-0.5, len(offsets) - 0.5), ylim=(0, 1.05), xlabel="offset (dotted: the prior)")
chart.set_xticks(range(len(offsets)), map(str, offsets))
chart.legend(loc="lower left")
figure.savefig(options.out / "occlusion.png", dpi=100)

if options.real:
    paths = sorted(options.real.glob("*.png"))
    # They have CLEVR's horizontal field of view, so the middle of each is a CLEVR frame.
    images = [ImageOps.fit(Image.open(path), tabletop.SIZE, Image.Resampling.BOX) for path in paths]
    posteriors = inference.smc(programs.clevr, images)
    for path, posterior in zip(paths, posteriors):
        print(f"{path.name}: {'fits' if posterior.fits else 'does not fit'}")
        for labels in posterior.label_probs():
            best = [max(probs.items(), key=lambda item: item[1]) for probs in labels.values()]
            print("  " + ", ".join(f"{label} {p:.2f}" for label, p in best))
    explain(posteriors, options.out / "occlusion-real.png", [path.stem for path in paths])
