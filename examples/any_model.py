"""The engine without an image: which model made these counts, and where is a hidden walker?

python examples/any_model.py
"""

import _options
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure

import inference

DAYS = torch.arange(80)


def steady():
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
    with pyro.plate("day", len(DAYS)):
        pyro.sample("count", dist.Poisson(rate))


def changing():
    before = pyro.sample("before", dist.Gamma(2.0, 0.5))
    after = pyro.sample("after", dist.Gamma(2.0, 0.5))
    change = pyro.sample("change", dist.Categorical(torch.ones(len(DAYS))))
    with pyro.plate("day", len(DAYS)):
        pyro.sample("count", dist.Poisson(torch.where(change > DAYS, before, after)))


class Walker:
    """A random walk, seen through noise with outliers."""

    def init(self, state):
        state["x"] = pyro.sample("start", dist.Normal(0.0, 1.0))

    def step(self, state, y=None):
        state["x"] = pyro.sample("x", dist.Normal(state["x"], 0.3))
        return pyro.sample("y", dist.StudentT(2.0, state["x"], 0.4), obs=y)


def main():
    options = _options.parse(__doc__)
    particles = 200 if options.quick else 1000
    pyro.set_rng_seed(0)
    figure = Figure((9, 3), layout="constrained")
    left, right = figure.subplots(1, 2)

    counts = torch.poisson(torch.where(DAYS < 50, 5.0, 3.0))
    one, two = (
        inference.smc(m, {"count": counts}, particles=particles) for m in (steady, changing)
    )
    print(two)
    gain = two.log_evidence - one.log_evidence
    draws = two.sample(200)
    rates = torch.where(
        draws["change"][:, None] > DAYS, draws["before"][:, None], draws["after"][:, None]
    )
    left.plot(DAYS, rates.T, color="C0", alpha=0.04)
    left.plot(DAYS, counts, "k.")
    left.set(title=f"A change is favoured by {gain:.1f} nats", xlabel="day", ylabel="count")

    walker, state, path, ys = Walker(), {}, [], []
    walker.init(state)
    for _ in range(80):
        ys.append(walker.step(state))
        path.append(state["x"])
    track = inference.smc(walker, ys, particles=particles)
    print(track)
    right.plot(ys, "k.", label="seen")
    right.plot(path, color="C1", label="true")
    right.plot(track.filtered["x"], color="C0", label="filtered")
    right.set(title="A particle filter", xlabel="step")
    right.legend(frameon=False)
    figure.savefig(options.out / "any_model.png", dpi=90)


if __name__ == "__main__":
    main()
