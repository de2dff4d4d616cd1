"""A healthy run beside a collapsed one, and a right sampler beside a wrong one.

python examples/diagnostics.py
"""

import _options
import pyro
import pyro.distributions as dist
import torch

import inference

X = torch.linspace(-1, 1, 30)


def line(noise=0.1):
    slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    offset = pyro.sample("offset", dist.Normal(0.0, 3.0))
    with pyro.plate("point", len(X)):
        pyro.sample("y", dist.Normal(slope * X + offset, noise))


def too_sure(model, observation, **options):
    """It believes in half the noise that there is."""
    return inference.smc(model, observation, **options | {"args": (0.05,)})


def main():
    options = _options.parse(__doc__)
    pyro.set_rng_seed(0)
    data = {"y": 2 * X - 1 + 0.1 * torch.randn(len(X))}

    healthy = inference.smc(line, data, guide="prior")  # a fitted start would need two stages
    collapsed = inference.importance(line, data)
    for name, posterior in (("healthy", healthy), ("collapsed", collapsed)):
        print(posterior, posterior.diagnostics, sep="\n", end="\n\n")
        posterior.plot_stages(options.out / f"stages_{name}.png")
    healthy.to_arviz().to_netcdf(options.out / "healthy.nc", engine="h5netcdf")

    settings = {
        "observe": ["y"],
        "trials": 5 if options.quick else 200,
        "particles": 200,
        "runs": 1,
    }
    for name, sampler in (("right", inference.smc), ("wrong", too_sure)):
        ranks = inference.sbc(line, sampler=sampler, **settings)
        print(ranks, end="\n\n")
        ranks.plot(options.out / f"ranks_{name}.png")


if __name__ == "__main__":
    main()
