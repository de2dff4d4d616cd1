"""Models whose answers are known, and a comparison that allows for Monte Carlo error."""

import math

import pyro
import pyro.distributions as dist
import torch

RUNS = 16


def assert_near(estimates, truth, slack=0.0):
    """Independent estimates along the first dimension average to ``truth``, within their error.

    Five standard errors on 15 degrees of freedom fail by chance once in 6,000 times.
    """
    estimates = estimates.double()
    error = estimates.std(0) / math.sqrt(len(estimates))
    gap = (estimates.mean(0) - torch.as_tensor(truth)).abs()
    assert (gap <= 5 * error + slack + 1e-6).all(), f"off by {gap}, with standard error {error}"


def run_means(posterior, name, of=lambda value: value):
    weights = posterior.weights / posterior.weights.sum(1, keepdim=True)
    return torch.einsum("rk,rk...->r...", weights, of(posterior.values[name]).double())


def assert_matches(posterior, log_evidence, **means):
    """The run is precise, has no doubts, and is right to within its precision."""
    assert posterior.converged, posterior.doubts
    assert posterior.diagnostics.log_evidence_sd < 0.5
    assert_near((posterior.outcome.log_evidence - log_evidence).exp(), 1.0)
    for name, mean in means.items():
        assert_near(run_means(posterior, name), mean, slack=1e-3)


def normal_pair():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x, 1.0))


PAIR_EVIDENCE = -1 - math.log(4 * math.pi) / 2  # of y = 2, where the mean of x is 1


def on_grid(log_density, low, high):
    """The log evidence and the mean of a one-dimensional posterior."""
    edges = torch.linspace(low, high, 20_001, dtype=torch.float64)
    grid = (edges[1:] + edges[:-1]) / 2
    terms = log_density(grid)
    return float(terms.logsumexp(0)) + math.log((high - low) / len(grid)), terms.softmax(0) @ grid


class Walk:
    """x[t] ~ N(0.9 x[t-1], 1) and y[t] ~ N(x[t], 0.5)."""

    def init(self, state):
        state["x"] = pyro.sample("start", dist.Normal(0.0, 1.0))

    def step(self, state, y):
        state["x"] = pyro.sample("x", dist.Normal(0.9 * state["x"], 1.0))
        pyro.sample("y", dist.Normal(state["x"], 0.5), obs=y)


def kalman(ys):
    """Walk's filtered means, and each observation's log predictive density."""
    mean, variance, means, terms = 0.0, 1.0, [], []
    for y in ys:
        mean, variance = 0.9 * mean, 0.81 * variance + 1
        if y is not None:
            spread = variance + 0.25
            terms.append(-((y - mean) ** 2 / spread + math.log(math.tau * spread)) / 2)
            mean, variance = mean + variance / spread * (y - mean), variance * 0.25 / spread
        means.append(mean)
    return torch.tensor(means), torch.tensor(terms)


class Hmm:
    """Three states, of which some cannot follow others. It is a chain, and a plain model."""

    def __init__(self, scale=1.0):
        self.moves = torch.tensor([[0.9, 0.1, 0.0], [0.0, 0.7, 0.3], [0.4, 0.0, 0.6]])
        self.first, self.means = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([-1.0, 0.5, 2.0])
        self.scale = scale

    def init(self, state):
        self.time = 0
        state["z"] = pyro.sample("start", dist.Categorical(self.first))

    def step(self, state, y):
        state["z"] = pyro.sample(f"z{self.time}", dist.Categorical(self.moves[state["z"]]))
        pyro.sample(f"y{self.time}", dist.Normal(self.means[state["z"]], self.scale), obs=y)
        self.time += 1

    def whole(self, ys):
        state = {}
        self.init(state)
        for y in ys:
            self.step(state, y)

    def forward_backward(self, ys):
        """The log evidence, and the filtered and smoothed probabilities."""
        moves = self.moves.double().log()
        emissions = dist.Normal(self.means.double(), self.scale).log_prob(ys.double()[:, None])
        forward, backward = [self.first.double().log()], [moves.new_zeros(3)]
        for ahead, behind in zip(emissions, emissions.flip(0)):
            forward.append((forward[-1][:, None] + moves).logsumexp(0) + ahead)
            backward.append((moves + behind + backward[-1]).logsumexp(1))
        forward, backward = torch.stack(forward[1:]), torch.stack(backward[:-1]).flip(0)
        return float(forward[-1].logsumexp(0)), forward.softmax(1), (forward + backward).softmax(1)
