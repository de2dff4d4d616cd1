"""Other ways to explain a shapes image: thresholds, Pyro's importance sampler, JAX and BlackJAX."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import ndimage

from benchmarks.shapes_data import HALF, INKS, paint

KINDS = [(shape, size) for shape in ("ball", "square") for size in HALF]
MOST, SIDE = 10, 128


def stamps():
    """``[6, 21, 21]``: the pixels that each kind covers."""
    objects = [{"shape": shape, "size": size, "position": [10, 10]} for shape, size in KINDS]
    return np.stack([np.array(paint([each], "1"))[:21, :21] for each in objects])


def threshold(image):
    """Connected components of each smoothed channel, named by the stamp that fits them best."""
    found, masks = [], stamps()
    for colour, plane in zip(INKS, np.moveaxis(np.asarray(image) / 255, 2, 0)):
        labels, count = ndimage.label(ndimage.uniform_filter(plane, 3) > 0.5)
        for label in range(1, count + 1):
            if (blob := labels == label).sum() < 30:
                continue
            y, x = np.round(ndimage.center_of_mass(blob)).astype(int)
            window = np.pad(plane, 10)[y : y + 21, x : x + 21]
            shape, size = KINDS[np.square(masks - window).sum((1, 2)).argmin()]
            found.append(
                {"shape": shape, "size": size, "color": colour, "position": [x + 0.5, y + 0.5]}
            )
    return found


def pyro_importance(pixels, count, sigma, particles):
    """Scores draws from the prior, told the count, with Pillow as the renderer."""

    def model():
        objects = []
        for index in range(count):
            shape = pyro.sample(f"shape{index}", dist.Categorical(torch.ones(2)))
            size = list(HALF)[pyro.sample(f"size{index}", dist.Categorical(torch.ones(3)))]
            colour = list(INKS)[pyro.sample(f"color{index}", dist.Categorical(torch.ones(3)))]
            bounds = torch.full((2,), float(HALF[size])), float(SIDE - HALF[size])
            position = pyro.sample(f"position{index}", dist.Uniform(*bounds).to_event(1))
            labels = {"shape": ("ball", "square")[shape], "size": size, "color": colour}
            objects.append(labels | {"position": position.tolist()})
        mean = torch.from_numpy(np.array(paint(objects))).permute(2, 0, 1) / 255
        pyro.sample("image", dist.Normal(mean, sigma).to_event(3), obs=pixels)

    with pyro.validation_enabled(False):
        return pyro.infer.Importance(model, num_samples=particles).run().get_log_normalizer()


def jax_squares():
    """``(image, scene) -> squared error``, for a scene of rows (present, kind, colour, x, y).

    Objects are stamped in order onto a frame of colour indices, so occlusion is handled.
    """
    import jax
    import jax.numpy as jnp

    masks = jnp.asarray(stamps())

    def squares(errors, scene):
        frame = jnp.zeros((SIDE + 20, SIDE + 20), jnp.uint8)
        for present, kind, colour, x, y in scene:
            under = jax.lax.dynamic_slice(frame, (y, x), (21, 21))
            stamp = jnp.where(masks[kind] & (present > 0), (colour + 1).astype(jnp.uint8), under)
            frame = jax.lax.dynamic_update_slice(frame, stamp, (y, x))
        frame = frame[10:-10, 10:-10]
        return jnp.select([frame == 1, frame == 2, frame == 3], list(errors[1:]), errors[0]).sum()

    return squares


def colour_errors(pixels):
    """``[4, H, W]``: each pixel's squared error if it is black, red, green or blue."""
    colours = np.concatenate([np.zeros((1, 3)), np.eye(3)])[..., None, None]
    return np.square(np.asarray(pixels)[None] - colours).sum(1).astype("f4")


def blackjax_smc(sigma, particles, moves):
    """``(pixels, seed) -> (log evidence, objects)``, by adaptive tempering from the prior.

    Each move redraws one slot from the prior, relabels it or shifts it. For speed it scores only
    the pixels that objects cover, and charges for overlap instead of drawing it.
    """
    import blackjax
    import jax
    import jax.numpy as jnp
    from blackjax.smc import resampling

    masks, halves = jnp.asarray(stamps()), jnp.array([HALF[size] for _, size in KINDS])
    constant = 3 * SIDE**2 * np.log(sigma * np.sqrt(2 * np.pi))
    ends = jnp.array([2, len(KINDS), 3, SIDE, SIDE])

    def log_prior(scene):
        half = halves[scene[:, 1], None]
        inside = (scene[:, 3:] >= half) & (scene[:, 3:] < SIDE - half)
        return jnp.where(inside, -jnp.log(SIDE - 2 * half), -jnp.inf).sum()

    def draw(key):
        labels, place = jax.random.split(key)
        row = jax.random.randint(labels, (5,), 0, ends)
        half = halves[row[1]]
        return row.at[3:].set(jax.random.randint(place, (2,), half, SIDE - half))

    def kernel(key, state, log_density):
        slot, way, fresh, shift, coin = jax.random.split(key, 5)
        slot, fresh = (
            jax.random.randint(slot, (), 0, MOST),
            jax.random.randint(fresh, (5,), 0, ends),
        )
        row = state.position[slot]
        shifted = row.at[3:].add(jax.random.randint(shift, (2,), -2, 3))
        ways = jnp.stack([fresh, row.at[:3].set(fresh[:3]), shifted.at[1].set(fresh[1]), shifted])
        scene = state.position.at[slot].set(ways[jax.random.randint(way, (), 0, 4)])
        new = blackjax.mcmc.random_walk.RWState(scene, log_density(scene))
        kept = jnp.log(jax.random.uniform(coin)) < new.logdensity - state.logdensity
        return jax.tree.map(lambda a, b: jnp.where(kept, a, b), new, state), kept

    def algorithm(errors):
        lifts = jnp.pad(errors[0] - errors[1:], ((0, 0), (10, 10), (10, 10)))

        def lift(row):
            window = jax.lax.dynamic_slice(lifts, (row[2], row[4], row[3]), (1, 21, 21))
            return row[0] * (window * masks[row[1]]).sum()

        def log_likelihood(scene):
            half, places, present = halves[scene[:, 1]], scene[:, 3:], scene[:, 0]
            depth = (half[:, None] + half)[..., None] - jnp.abs(places[:, None] - places)
            shared = jnp.triu(depth.clip(0).prod(2) * present * present[:, None], 1).sum()
            return (jax.vmap(lift)(scene).sum() - 2 * shared) / (2 * sigma**2)

        parts = kernel, blackjax.mcmc.random_walk.init, {}, resampling.systematic
        return blackjax.adaptive_tempered_smc(
            log_prior, log_likelihood, *parts, 0.5, num_mcmc_steps=moves
        )

    step = jax.jit(lambda key, state, errors: algorithm(errors).step(key, state))

    @jax.jit
    def start(key, errors):
        return algorithm(errors).init(
            jax.vmap(jax.vmap(draw))(jax.random.split(key, (particles, MOST)))
        )

    def run(pixels, seed):
        errors, key = colour_errors(pixels), jax.random.key(seed)
        state, log_evidence = (
            start(key, errors),
            -float(errors[0].sum()) / (2 * sigma**2) - constant,
        )
        while state.tempering_param < 1:
            key, own = jax.random.split(key)
            state, info = step(own, state, errors)
            log_evidence += float(info.log_likelihood_increment)
        objects = [
            dict(
                zip(("shape", "size"), KINDS[kind]),
                color=list(INKS)[colour],
                position=[x + 0.5, y + 0.5],
            )
            for present, kind, colour, x, y in np.array(state.particles[state.weights.argmax()])
            if present
        ]
        return log_evidence, objects

    return run
