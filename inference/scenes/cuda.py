"""The moves' own source on a GPU, with one thread for each tile.

Each kernel and hook is a plain Python function, so it is made again with globals in which the
others are device functions, a strip is one pixel, and ``call_*`` is the hook itself. The search,
the world's moves and the evidence stay on the CPU, so a chain's arrays cross the bus each round.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import cuda

from inference.scenes import hooks
from inference.scenes.chain import Chain
from inference.scenes.kernels import jobs, moves, native, prior, proposal, state, windows
from inference.scenes.kernels.state import MEAN, TRIAL
from inference.scenes.target import Target
from renderers import lanes

_MODULES = lanes, native, state, prior, proposal, windows, moves, jobs
#: The hooks that a sweep calls, and a source for one that a program lacks and so never calls.
_CALLED = "log_each", "log_pair", "locate", "enclose", "paint", "score"
_UNUSED = "def hook(address, constants, first, second):\n    return 0.0\n"
_BLOCK = 32  # threads: one warp, since tiles are few and their moves diverge


class Arrays(NamedTuple):
    """Those of a :class:`state.Chain` that a sweep uses."""

    status: Any
    stop: Any
    hooks: Any
    constants: Any
    axes: Any
    counts: Any
    image: Any
    planes: Any
    rows: Any
    worlds: Any
    tiles: Any
    windows: Any
    lineups: Any
    tuning: Any
    shares: Any
    components: Any
    weights: Any
    occupancy: Any
    members: Any


def _device_modules() -> dict[ModuleType, ModuleType]:
    """A twin of each kernel module, whose functions are compiled for the device when called."""
    twins = {module: ModuleType(module.__name__) for module in _MODULES}
    made: dict[Any, Any] = dict(twins)
    for module, twin in twins.items():
        for value in vars(module).values():
            if isinstance(value, FunctionType) and value.__globals__ is vars(module):
                made[value] = cuda.jit(FunctionType(value.__code__, vars(twin)), device=True)
    for module, twin in twins.items():
        for name, value in vars(module).items():
            known = isinstance(value, FunctionType | ModuleType) and value in made
            setattr(twin, name, made[value] if known else value)
        twin.LANES = 1  # type: ignore[attr-defined]
    return twins


@cache
def _build(sources: tuple[str, ...]) -> Callable[..., None]:
    twins, called = _device_modules(), {}
    names = {name: getattr(twins[lanes], name) for name in hooks.NAMES}
    for name, source in zip(_CALLED, sources):
        exec(source, own := dict(names, __name__=__name__))
        called[f"call_{name}"] = cuda.jit(own["hook"], device=True)
    enclose, paint = called["call_enclose"], called["call_paint"]

    # These two index several rows as one array.
    def call_enclose(address: int, constants: Any, rows: Any, count: int, world: Any) -> float:
        return enclose(address, constants, rows.flat, count, world)

    def call_paint(
        address: int, constants: Any, rows: Any, lineup: Any, count: int, world: Any,
        backdrop: Any, frame: Any, window: Any,
    ) -> float:  # fmt: skip
        return paint(address, constants, rows.flat, lineup, count, world, backdrop, frame, window)

    called |= {f.__name__: cuda.jit(f, device=True) for f in (call_enclose, call_paint)}
    for twin in twins.values():
        vars(twin).update(called)
    sweep, colour_of = twins[moves].sweep, twins[jobs].colour_of

    def sweep_tiles(chain: Any, colour: int, effort: float) -> None:
        index = cuda.grid(1)
        if index < len(chain.tiles) and colour_of(chain, index) == colour:
            sweep(chain, chain.tiles[index], effort)

    return cuda.jit(sweep_tiles)


def kernel_for(target: Target) -> Any:
    """``kernel[blocks, threads](arrays, colour, effort)``. It is compiled when first launched."""
    own = target.lowered
    return _build(tuple(own[name].source if name in own else _UNUSED for name in _CALLED))


def arrays_of(chain: Chain) -> Arrays:
    """Views of the chain's own, without the room that this round's tiles cannot use."""
    used = int(chain.tiles.start[-1] + chain.tiles.room[-1])
    whole = Arrays(*(getattr(chain.state, name) for name in Arrays._fields))
    records = {
        name: array.view((np.record, array.dtype))
        for name, array in whole._asdict().items()
        if name in ("status", "axes", "tiles")
    }
    return whole._replace(
        planes=whole.planes[: TRIAL + 1],
        rows=whole.rows[:used],
        lineups=whole.lineups[: 9 * used],
        **records,
    )


def _sweep(chain: Chain, effort: float) -> None:
    kernel, here = kernel_for(chain.target), arrays_of(chain)
    there = Arrays(*(
        tuple(map(cuda.to_device, each)) if isinstance(each, tuple) else cuda.to_device(each)
        for each in here
    ))  # fmt: skip
    for colour in chain.colours:
        kernel[-(-len(here.tiles) // _BLOCK), _BLOCK](there, colour, effort)
    there.planes[MEAN].copy_to_host(here.planes[MEAN])
    for name in ("rows", "tiles", "tuning"):
        getattr(there, name).copy_to_host(getattr(here, name))
    if stopped := there.stop.copy_to_host()[0]:
        here.stop[0] = stopped


def sweeper(
    target: Target, device: torch.device
) -> tuple[Callable[[Chain, float], None] | None, str]:
    """What does a chain's sweeps on this device, or ``None`` for the CPU; and the path's name."""
    path, status = target.program.path, target.status[0]
    if not target.compiled:
        return None, f"{path}; on the CPU, since a GPU cannot call Python"
    if status["columns"] * status["rows"] == 1:
        return None, f"{path}; on the CPU, since the frame is one tile"
    if not status["independent"]:
        return None, f"{path}; on the CPU, since a capped or fixed count ties the tiles together"
    if not cuda.is_available():
        return None, f"{path}; on the CPU, since numba finds no GPU (pip install 'unrender[gpu]')"

    def sweep(chain: Chain, effort: float) -> None:
        with cuda.gpus[device.index or 0]:
            _sweep(chain, effort)

    return sweep, f"{path}, with the objects' moves on CUDA"
