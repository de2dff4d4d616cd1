"""Calling a function that was written for one row on many.

``torch.vmap`` does it, until the code branches on a value. Then every row follows the first one's
branches, the rows that would have gone the same way are kept, and the rest go round again: one
pass for each path through the code. Code that needs each row's own numbers runs in a plain loop.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from renderers.record import Record, labels_of

_ESCAPES = {Tensor.__bool__, Tensor.__index__, Tensor.__int__, Tensor.__float__, Tensor.item}
_MOST_PATHS = 256


def is_batched(value: Tensor) -> bool:
    """Whether ``value`` differs between the rows of the surrounding vmap."""
    return torch.func.debug_unwrap(value) is not value


class _Follow(TorchFunctionMode):
    """Gives Python the first row's value when it asks for one, and notes which rows share it."""

    def __init__(self, agreeing: Tensor) -> None:
        super().__init__()
        self.agreeing = agreeing

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in _ESCAPES and is_batched(args[0]):
            value = args[0].reshape(())
            value = value != 0 if fn is Tensor.__bool__ else value
            first = torch.func.debug_unwrap(value).detach().flatten()[0]
            if value.is_floating_point() and first != first.round():
                raise RuntimeError("a continuous value is needed as a Python number")
            self.agreeing = self.agreeing & (value == first)
            return fn(first)
        return fn(*args, **(kwargs or {}))


class Rowwise:
    """``fn`` mapped over the first dimension of its tensor and record arguments.

    Args:
        fn: Returns a tensor or a number, or tuples and dicts of those.
        resumes: ``fn``'s first result is its first argument with some random draws filled in. A
            row that goes round again keeps them, since drawing afresh would favour the first path.
    """

    def __init__(self, fn: Callable[..., Any], resumes: bool = False) -> None:
        self.fn, self.resumes = fn, resumes
        self._ways = [self._together, self._by_path, self._one_by_one]
        self._follow: _Follow | None = None

    @property
    def loops(self) -> bool:
        """Whether it has come to running one row at a time."""
        return len(self._ways) == 1

    @property
    def agreeing(self) -> Tensor | None:
        """Inside ``fn``: whether this row is still on its own path, if that is in doubt."""
        return self._follow and self._follow.agreeing  # type: ignore[return-value]

    def __call__(self, *arguments: Record | Tensor) -> Any:
        raw = [vars(each) if isinstance(each, Record) else each for each in arguments]
        device = tree_leaves(raw)[0].device

        def one(*rows: Any) -> Any:
            result = self.fn(*[
                Record(row, labels_of(each)) if isinstance(each, Record) else row
                for row, each in zip(rows, arguments)
            ])  # fmt: skip
            return tree_map(
                lambda x: x if isinstance(x, Tensor) else torch.tensor(x, device=device), result
            )

        # A real mistake in `fn` fails every way, and is raised by the last, where it reads best.
        for tried, way in enumerate(self._ways):
            try:
                result = way(one, raw)
            except Exception:
                if way == self._ways[-1]:
                    raise
            else:
                del self._ways[:tried]
                return result

    def _together(self, one: Callable[..., Any], raw: list[Any]) -> Any:
        return torch.vmap(one, randomness="different")(*raw)

    def _by_path(self, one: Callable[..., Any], raw: list[Any]) -> Any:
        first = tree_leaves(raw)[0]

        def following(*rows: Any) -> Any:
            with _Follow(first.new_ones((), dtype=torch.bool)) as self._follow:
                return one(*rows), self.agreeing

        waiting = torch.arange(len(first), device=first.device)
        parts, members = [], []
        try:
            while len(waiting):
                result, done = self._together(following, raw)
                if not done[0] or len(parts) > _MOST_PATHS:
                    raise RuntimeError("too many paths")
                parts.append(tree_map(lambda value, rows=done: value[rows], result))
                members.append(waiting[done])
                raw = [result[0], *raw[1:]] if self.resumes else raw
                raw, waiting = tree_map(lambda value, rows=~done: value[rows], (raw, waiting))
        finally:
            self._follow = None
        order = torch.cat(members).argsort()
        return tree_map(lambda *values: torch.cat(values)[order], *parts)

    def _one_by_one(self, one: Callable[..., Any], raw: list[Any]) -> Any:
        rows = range(len(tree_leaves(raw)[0]))
        results = [one(*tree_map(lambda value, row=row: value[row], raw)) for row in rows]
        return tree_map(lambda *values: torch.stack(values), *results)
