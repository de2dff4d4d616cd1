import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size

import inference
from benchmarks.nuts_models import PROBLEMS
from tests.engine.references import RUNS, assert_near


@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)
def test_means_agree_with_nuts_and_with_quadrature(problem):
    posterior = inference.smc(problem.model, particles=500, runs=RUNS, seed=0)
    assert posterior.converged
    by_run = (RUNS * posterior.weights[..., None] * problem.table(posterior.values, 2)).sum(1)
    mean, sd = problem.moments()
    assert_near(by_run, mean, slack=0.01 * sd)
    ours = problem.table({name: posterior.sd(name) for name in problem.sites}, 0)
    torch.testing.assert_close(ours.double(), sd, rtol=0.07, atol=0)

    torch.manual_seed(0)
    mcmc = MCMC(NUTS(problem.model, max_tree_depth=4), 200, 70, disable_progbar=True)
    mcmc.run()
    draws = problem.table(mcmc.get_samples())
    error = sd / effective_sample_size(draws[None]).abs().clamp(max=len(draws)).sqrt()
    assert ((draws.mean(0) - by_run.mean(0)).abs() < 4 * error).all()
