"""Long and awkward sequences, smoothed states and static parameters."""

import numpy as np
import pytest
import torch

import inference
from benchmarks import convergence_problems as problems
from inference.models import sequences, static
from tests.engine.references import RUNS, Hmm, Walk, assert_matches, assert_near, kalman, run_means


def test_a_long_healthy_filter_has_no_doubt():
    problem = problems.walk(problems.Walk(0.9, 1.0, 0.5), 1000, np.random.default_rng(0))
    posterior = inference.smc(problem.model, problem.data, seed=0)
    assert posterior.converged, posterior.doubts
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=1.0)  # 4 errors


@pytest.mark.parametrize("shift", [3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_level_shift_that_leaves_the_particles_behind_is_doubted(shift, seed):
    problem = problems.walk(problems.Walk(1.0, 0.05, 1.0), 200, np.random.default_rng(seed), shift)
    posterior = inference.smc(problem.model, problem.data, seed=seed)
    assert not posterior.converged or abs(posterior.log_evidence - problem.log_evidence) < 1


@pytest.mark.filterwarnings("error")
def test_a_float32_matrix_is_taken_as_float64_at_every_step():
    class Turned(Walk):
        pull = torch.tensor([[0.9]])

        def step(self, state, y):
            state["x"] = (state["x"][:, None] @ self.pull)[:, 0] / 0.9
            super().step(state, y)

    ys = [0.4, -1.3, -2.0, -0.2, 1.9, 2.6, 0.8]
    means, terms = kalman(ys)
    assert_matches(inference.smc(Turned(), ys, runs=RUNS, seed=0), terms.sum(), x=means[-1])


def test_states_far_from_zero_keep_their_precision():
    class Clock(problems.Walk):
        def init(self, state):
            super().init(state)
            state["x"] = state["x"] + 1.7e9

    ys = np.array([0.4, -1.3, 0.2, 1.9])
    evidence, mean, sd = problems.kalman(ys, 1.0, 1.0, 0.5)
    posterior = inference.smc(Clock(1.0, 1.0, 0.5), ys + 1.7e9, runs=RUNS, seed=0)
    assert_near((posterior.outcome.log_evidence - evidence).exp(), 1.0)
    assert_near(run_means(posterior, "x", lambda x: x - 1.7e9), mean)
    assert posterior.sd("x") == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("memory", [sequences.MOST_PENDING, 200_000], ids=["at once", "in batches"])
def test_smoothed_states_are_the_gaussian_posteriors(memory, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_PENDING", memory)
    model, steps = problems.Walk(0.9, 1.0, 1.0), 80
    ys = torch.tensor(model.simulate(steps, np.random.default_rng(0)))
    times = torch.arange(steps + 1).double()
    root = (0.9 ** (times[:, None] - times)).tril()[1:]
    covariance = torch.linalg.inv(torch.linalg.inv(root @ root.T) + torch.eye(steps))
    posterior = inference.smc(model, ys, particles=500, runs=RUNS, seed=0)
    sds = covariance.diag().sqrt()

    def error(means):
        return ((means - covariance @ ys) / sds).square().mean().sqrt()

    # A step keeps about 400 effective ancestors in all, so its mean is within 0.05 sd.
    assert error(posterior.smoothed["x"]) < 0.1 < 0.4 < error(posterior.filtered["x"])
    assert (posterior.smoothed_sd["x"] / sds).mean() == pytest.approx(1.0, abs=0.02)


def test_smoothed_states_of_an_hmm():
    ys = torch.tensor([0.4, -1.3, -2.0, -0.2, 1.9, 2.6, 0.8, 1.1, -0.6])
    smoothed = Hmm().forward_backward(ys)[2] @ torch.arange(3.0).double()
    posterior = inference.smc(Hmm(), ys, runs=RUNS, seed=0)
    assert (posterior.smoothed["z"] - smoothed).abs().max() < 0.07  # 5 errors of a mean of 2,000


def assert_the_stride_is_inferred():
    problem = problems.walk(problems.Walk(0.9, None, 0.5), 150, np.random.default_rng(0))
    posterior = inference.smc(problem.model, problem.data, runs=RUNS, seed=0)
    assert_near((posterior.outcome.log_evidence - problem.log_evidence).exp(), 1.0)
    errors = run_means(posterior, "stride", lambda x: (x.log() - problem.mean) / problem.sd)
    assert_near(errors, 0.0)
    assert posterior.values["stride"].log().std() == pytest.approx(problem.sd, rel=0.2)
    assert len(posterior.values["stride"].unique()) > 300
    assert posterior.converged, posterior.doubts


def test_a_static_parameter_does_not_collapse():
    assert_the_stride_is_inferred()


def test_a_static_parameters_proposal_left_out_would_be_noticed(monkeypatch):
    draws = static.Draws
    monkeypatch.setattr(static, "Draws", lambda *given: draws(*given[:2], 0 * given[2]))
    with pytest.raises(AssertionError, match="off by"):
        assert_the_stride_is_inferred()
