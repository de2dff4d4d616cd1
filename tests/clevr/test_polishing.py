"""The sampler's path for inexact windows, on a scene small enough for plain Monte Carlo."""

import inference
from inference.scenes import moves, polishing
from tests.scenes import blobs
from tests.scenes.test_exactness import drift

RUNS = 16


def test_the_evidence_is_right(monkeypatch):
    scene, finished, finish = blobs.field(), [], polishing.finish
    scene.renderer.exact = False
    monkeypatch.setattr(polishing, "finish", lambda *given: finished.append(1) or finish(*given))
    schedule = [0.1, 0.25, 0.4, 0.6, 0.8, 1.0]
    posterior = inference.smc(
        scene, blobs.image(), particles=100, runs=RUNS, seed=1, schedule=schedule
    )
    assert finished
    ratios = (posterior.outcome.log_evidence - blobs.reference("field")[0]).exp()
    spread = float(ratios.var() / RUNS + 0.02**2) ** 0.5  # the reference is good to about 2%
    assert abs(ratios.mean() - 1) < 4 * spread < 0.4


def test_redrawing_several_objects_keeps_the_target(monkeypatch):
    assert drift("field", moves.Mover.redraw, monkeypatch) < 4


def test_redrawing_without_the_hastings_term_is_caught(monkeypatch):
    judge = moves.Mover.judge
    monkeypatch.setattr(moves.Mover, "judge", lambda self, new, correction: judge(self, new, 0.0))
    assert drift("field", moves.Mover.redraw, monkeypatch) > 6
