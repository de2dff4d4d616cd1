import pytest
import torch
from scipy import stats

from programs.likelihoods import Cauchy, Given


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("step", [0.0, 1 / 255])
def test_density_and_derivatives(step, repeated):
    torch.manual_seed(0)
    observed = (1.4 * torch.rand(2, 3, 5, 4) - 0.2).clamp(0, 1).mul(255).round().div(255).double()
    observed = observed[:1].expand_as(observed) if repeated else observed
    mean, scale = torch.rand_like(observed), torch.tensor([0.02, 0.3]).double().view(2, 1, 1, 1)
    likelihood, given, law = Cauchy(), Given(scale, step, None), stats.cauchy(mean, scale)
    expected, inside = torch.from_numpy(law.logpdf(observed)), torch.ones_like(mean).bool()
    if step:
        inside = (observed > 0) & (observed < 1)
        tails = torch.from_numpy(law.logcdf(step / 2)), torch.from_numpy(law.logsf(1 - step / 2))
        expected = expected.where(inside, torch.where(observed == 0, *tails))
    low, middle, high = (likelihood.log_prob(observed, mean + h, given) for h in (-1e-5, 0, 1e-5))
    torch.testing.assert_close(middle, expected)
    close = {"rtol": 1e-3, "atol": 1e-3}
    slope = likelihood.slope(observed, mean, given)
    torch.testing.assert_close(slope[inside], ((high - low) / 2e-5)[inside], **close)


def test_noise_has_the_stated_law():
    torch.manual_seed(0)
    draws = Cauchy().sample(torch.ones(1, 1, 100, 100), Given(torch.tensor(0.1), 0.0, None))
    assert stats.kstest(draws.flatten(), stats.cauchy(1, 0.1).cdf).pvalue > 0.01
