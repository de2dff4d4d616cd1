"""Ovals, boxes and triangles of any size and colour, drawn by Pillow."""

import pyro
import pyro.distributions as dist

import inference
import programs
import renderers


def figure():
    pyro.sample("shape", programs.Choice("oval", "box", "triangle"))
    pyro.sample("size", dist.Uniform(6.0, 42.0).expand([2]).to_event(1))
    pyro.sample("color", dist.Uniform(0.0, 1.0).expand([3]).to_event(1))
    pyro.sample("position", dist.Uniform(0.0, 128.0).expand([2]).to_event(1))


def draw(canvas, figure):
    (x, y), (width, height) = figure.position, figure.size
    left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    fill = tuple(round(255 * value) for value in figure.color)
    if figure.shape == "oval":
        canvas.ellipse([left, top, right, bottom], fill=fill)
    elif figure.shape == "box":
        canvas.rectangle([left, top, right, bottom], fill=fill)
    else:
        canvas.polygon([(left, top), (right, top), (x, bottom)], fill=fill)


figures = programs.Scene(figure, renderers.Pillow(draw, size=(128, 128)), max_objects=6)

if __name__ == "__main__":
    from _options import parse

    from unrender.figures import explain

    options = parse(__doc__, images="a folder of 128×128 PNGs (default: simulations)")
    images = sorted(options.images.glob("*.png")) if options.images else []
    images = images or figures.simulate(1 if options.quick else 4, seed=4, noise=0.05).images
    posteriors = inference.smc(figures, images, seed=0)
    print("objects in each image:", [len(posterior.best()) for posterior in posteriors])

    # The paper's program has no triangles, and says so.
    wrong = inference.smc(programs.shapes, images[0])
    print("programs.shapes fits the first:", wrong.fits)
    titles = ["under programs.shapes", *["under this program"] * len(posteriors[:3])]
    explain([wrong, *posteriors[:3]], options.out / "figures.png", titles)
