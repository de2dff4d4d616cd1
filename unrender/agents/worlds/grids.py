"""Shortest paths for an agent that faces one way, steps forward and turns on the spot."""

from collections import deque
from collections.abc import Set

Cell = tuple[int, int]  # (x, y)
Pose = tuple[int, int, int]  # (x, y, direction)

STEPS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # by direction: right, down, left, up


def distances(free: Set[Cell], target: Cell) -> dict[Pose, int]:
    """The number of moves from every pose until the agent faces ``target``."""
    found = {
        (target[0] - dx, target[1] - dy, direction): 0
        for direction, (dx, dy) in enumerate(STEPS)
        if (target[0] - dx, target[1] - dy) in free
    }
    queue = deque(found)
    while queue:
        x, y, direction = pose = queue.popleft()
        dx, dy = STEPS[direction]
        turns = (x, y, (direction + 1) % 4), (x, y, (direction - 1) % 4)
        for earlier in (*turns, (x - dx, y - dy, direction)):
            if earlier[:2] in free and earlier not in found:
                found[earlier] = found[pose] + 1
                queue.append(earlier)
    return found


def next_move(remaining: dict[Pose, int], pose: Pose) -> str:
    """``forward``, ``left`` or ``right`` along a shortest path, in that order on a tie."""
    x, y, direction = pose
    dx, dy = STEPS[direction]
    moves = {
        "forward": (x + dx, y + dy, direction),
        "left": (x, y, (direction - 1) % 4),
        "right": (x, y, (direction + 1) % 4),
    }
    return min(moves, key=lambda name: remaining.get(moves[name], len(remaining)))


def egocentric(free: Set[Cell], pose: Pose, target: Cell, reach: int = 7) -> list[float]:
    """The true state as the agent has it: the target's offset, and the cells around both."""
    x, y, direction = pose
    ax, ay = STEPS[direction]
    dx, dy = target[0] - x, target[1] - y
    offset = dx * ax + dy * ay, dy * ax - dx * ay
    state = [float(value == k) for value in offset for k in range(-reach, reach + 1)]
    for cx, cy in ((x, y), target):
        state += [
            float((cx + i * ax - j * ay, cy + i * ay + j * ax) not in free)
            for i in range(-reach, reach + 1)
            for j in range(-reach, reach + 1)
            if min(abs(i), abs(j)) <= 1
        ]
    return [offset[0] / 2, offset[1] / 2, *state]
