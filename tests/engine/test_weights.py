"""Resampling schemes, and the solver that picks each step."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.particles.loop import effective_size
from inference.particles.resampling import SCHEMES
from inference.particles.tempering import solve_step
from tests.engine.references import assert_near

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
some_weights = st.lists(st.just(0.0) | st.floats(1e-30, 1.0), min_size=1, max_size=40).filter(any)


def copies(ancestors):
    return torch.zeros_like(ancestors).scatter_add_(1, ancestors, torch.ones_like(ancestors))


@each_scheme
def test_expected_copies_follow_the_weights(scheme):
    torch.manual_seed(0)
    weights = torch.tensor([0.0, 3.1, 0.2, 0.0, 1.0, 0.05, 2.65, 0.0])
    counts = copies(SCHEMES[scheme](weights.expand(20_000, -1)))
    assert_near(counts, 8 * weights / weights.sum())


@each_scheme
@given(weights=some_weights)
def test_ancestors_are_in_order_and_have_weight(scheme, weights):
    torch.manual_seed(0)
    weights = torch.tensor([weights, weights[::-1]])
    ancestors = SCHEMES[scheme](weights)
    assert ancestors.shape == weights.shape
    assert (ancestors.diff() >= 0).all()
    assert (weights.gather(1, ancestors) > 0).all()
    excess = copies(ancestors) - weights.double() / weights.double().mean(1, keepdim=True)
    if scheme == "systematic":
        assert excess.abs().max() < 1 + 1e-9
    if scheme == "residual":
        assert excess.min() > -1 - 1e-9


@each_scheme
def test_no_index_runs_off_the_end_of_100_000_particles(scheme):
    torch.manual_seed(0)
    weights = torch.randn(1, 100_000).softmax(1)
    for shift in range(300 if scheme == "systematic" else 10):
        assert SCHEMES[scheme](weights.roll(shift))[0, -1] < 100_000


@each_scheme
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_most_extreme_uniform_draws_stay_in_range(scheme, uniform, monkeypatch):
    monkeypatch.setattr(
        torch, "rand", lambda *size, **options: torch.full(size, uniform, **options)
    )
    monkeypatch.setattr(
        torch, "rand_like", lambda x, **options: torch.full_like(x, uniform, **options)
    )
    weights = torch.tensor([[0.0, 0.1, 0.7, 0.3, 0.9, 0.1, 0.0]])
    assert (weights.gather(1, SCHEMES[scheme](weights)) > 0).all()


@given(
    scale=st.floats(1, 1e12),
    skew=st.sampled_from([-1, 1]),
    fraction=st.floats(0.1, 0.9),
    count=st.sampled_from([200, 40_000]),
)
def test_a_step_meets_its_ess_within_a_percent(scale, skew, fraction, count):
    torch.manual_seed(0)
    ratio = (skew * scale * torch.randn(2, count).exp()).double() - 1e6
    goal, most = torch.full((2,), fraction * count), torch.ones(2, dtype=torch.float64)
    step = solve_step(torch.zeros_like(ratio), ratio, goal, most)
    reached = effective_size(step[:, None] * ratio) / goal
    assert ((reached >= 1 - 1e-6) & ((reached < 1.01) | (step == 1))).all()
