"""Figures and the report, from a posterior whose every number is known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage

from renderers.files.images import Letterbox
from tests.app.test_infer import Page
from unrender import figures, stretch
from unrender.scenes import report


def star_field(count, side, zoom=1):
    """A posterior's interface, for stars on a sky of 1,000 in a file ``zoom`` times the frame."""
    random = np.random.default_rng(0)
    places, fluxes = random.uniform(0, side, (count, 2)), 1000 * (1 + random.pareto(1.0, count))
    light = np.zeros((side, side))
    np.add.at(light, tuple(places.astype(int).T[::-1]), fluxes)
    mean = torch.tensor(1000 + ndimage.gaussian_filter(light, 1.3))[None].float()
    image = torch.tensor(random.poisson(mean)).float()
    objects = [
        {
            "flux": flux,
            "position": place,
            "sd": {"flux": 150.0, "position": [300 / flux, 200 / flux]},
            "pixel": [zoom * at for at in place],
            "confidence": min(flux / 1300, 1.0),
        }
        for place, flux in zip((places // 1 + 0.5).tolist(), fluxes.tolist())
    ]
    counts = torch.arange(count + 200) - count
    return SimpleNamespace(
        image=image,
        reconstruction=mean,
        residual=image - mean,
        best=lambda: objects,
        boxes=lambda: [[x - 3, y - 3, x + 3, y + 3] for x, y in (o["pixel"] for o in objects)],
        count_probs=(-(counts**2) / (1 + count / 10)).softmax(0),
        fits=True,
        misfit=None,
        observation=SimpleNamespace(letterbox=Letterbox((zoom * side,) * 2, (side, side))),
    )


def stored(posterior):
    entry = {"image_filename": "sky.fits", "fits": True, "converged": True, "doubts": []}
    entry |= {"log_evidence": None, "world": {}, "objects": posterior.best()}
    entry["count_probs"] = posterior.count_probs.tolist()
    return {"entry": entry, "pictures": report.pictures(posterior, entry, close_up=True)}


@pytest.mark.parametrize("count", [0, 12])
def test_a_figure_is_in_the_files_pixels_and_the_programs_units(count, tmp_path):
    posterior = star_field(count, 48, zoom=2)
    panels = figures.explain(posterior, tmp_path / "sky.pdf", [r"$\not maths$"]).axes
    assert (tmp_path / "sky.pdf").read_bytes().startswith(b"%PDF")
    for ax, planes in zip(panels, (posterior.image, posterior.reconstruction, posterior.residual)):
        (shown,) = ax.images
        assert (ax.get_xlim(), ax.get_ylim()) == ((0, 96), (96, 0))
        assert np.array_equal(shown.get_array(), planes[0]) and shown.colorbar is not None
    assert sum(bar.get_height() for bar in panels[3].patches) == pytest.approx(1, abs=0.01)


def test_an_ellipse_holds_its_probability():
    posterior = star_field(1, 32, zoom=2)
    drawn, (star,) = figures.ellipses(posterior, figures.image(posterior), 0.8), posterior.best()
    errors = 2 * np.random.default_rng(0).normal(0, star["sd"]["position"], (20_000, 2))
    radii = np.hstack([drawn.get_widths(), drawn.get_heights()]) / 2
    assert np.mean(np.hypot(*(errors / radii).T) < 1) == pytest.approx(0.8, abs=0.01)
    assert drawn.get_offsets().tolist() == [star["pixel"]]
    star["position"] = [-0.5, 2.0]  # as on a table top
    with pytest.raises(ValueError, match="in pixels"):
        figures.ellipses(posterior, drawn.axes)


def test_outlines_follow_a_label_image():
    posterior, labels = star_field(1, 32), np.zeros((32, 32), int)
    labels[0:2, 5:8], labels[0:2, 8] = 1, 2
    lines = np.array(figures.outlines(posterior, figures.image(posterior), labels).get_segments())
    assert len(lines) == 12 + 2  # round both, and between them
    assert (lines.min((0, 1)).tolist(), lines.max((0, 1)).tolist()) == ([5, 0], [9, 2])


@pytest.mark.parametrize("unit", [1, 1 / 65535])
def test_a_faint_star_shows_beside_a_bright_one_and_a_hot_pixel(unit):
    posterior = star_field(40, 128)
    posterior.image[0, 0, 0] = 1e9
    for name in ("image", "reconstruction", "residual"):
        getattr(posterior, name).mul_(unit)
    sky, faint = stretch.choose(posterior).shade(unit * np.array([1000, 1100]))
    assert sky < 0.3 and faint - sky > 0.1


def test_a_report_of_5000_objects_is_small(tmp_path, monkeypatch):
    card, path = stored(star_field(5000, 1024)), tmp_path / "report.html"
    report.write(path, "stars", [card], {})
    page = Page(path)
    assert path.stat().st_size < 800_000 and len(page.tags) < 200 and "5,000 found" in page.text
    monkeypatch.setattr(report, "MOST_BYTES", 2_000_000)
    report.write(path, "stars", [card] * 10, {})
    assert path.stat().st_size < 2_100_000 and Page(path).text.count("sky.fits") == 10
