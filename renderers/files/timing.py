"""Even time steps, from frames that show for uneven times.

Writers merge equal neighbours into one long frame, and recorders skip a pause. Either way the long
frame is repeated again. Clocks also round and jitter, which must neither repeat nor drop a frame.
"""

import math
from collections.abc import Sequence

import numpy as np

_GLITCHES = 0.05  # the share of frames that may be too short, or off the grid, without setting it
_DRIFT = 0.75  # steps by which the frames may run ahead of or behind their true times
GIF_CLOCK = 10  #: the milliseconds to which a GIF rounds


def repeats(durations: Sequence[float], clock: int = 1) -> list[int]:
    """How many steps each frame lasts, given its milliseconds. Zero means that it is not known.

    ``clock`` is the unit to which the format rounds, where the durations are whole multiples of it.
    """
    # A movie's last duration is only its writer's guess.
    known = np.array([each for each in durations[:-1] if each > 0])
    if not len(known):
        return [1] * len(durations)
    step, counts, drift = _step(known, 0 if (known % clock).any() else clock), [], 0.0
    for duration in durations:
        steps = duration / step if duration > 0 else 1
        count = max(round(steps), 1)
        if abs(drift + steps - count) > _DRIFT:
            count = max(round(drift + steps), 0)
        drift += steps - count
        counts.append(count)
    return [*counts[:-1], max(counts[-1], 1)]


def _step(durations: np.ndarray, clock: int) -> float:
    """The usual time of the short frames, or the divisor that all share if that does not fit."""
    step = short = float(np.quantile(durations, _GLITCHES, method="lower"))
    for _ in range(2):  # a low quantile of jittered times is too low to centre the first mean
        single = ((durations / step).round() == 1) | (abs(durations - short) <= clock)
        step = float(durations[single].mean())
    divisor = math.gcd(*durations.round().astype(int).tolist())
    uneven = np.mean(abs(durations / step - (durations / step).round()) > 0.1) > _GLITCHES
    return divisor if uneven and divisor > max(GIF_CLOCK, step / 8) else step
