"""Calling a function that was written for one row on many.

``torch.vmap`` does it, until the code branches on a value. Then every row follows the first one's
branches, the rows that would have gone the same way are kept, and the rest go round again: one
pass for each path through the code. Code that writes into a tensor of its own making is given one
for each row. Code that needs each row's own numbers runs in a plain loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from renderers.record import Record, labels_of

_ESCAPES = {Tensor.__bool__, Tensor.__index__, Tensor.__int__, Tensor.__float__, Tensor.item}
_MAKERS = {torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, torch.clone, Tensor.clone}
_MAKERS |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like}
_MAKERS |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full}
_MOST_PATHS = 256

Flat = Callable[..., tuple[Tensor, ...]]


def is_batched(value: Tensor) -> bool:
    """Whether ``value`` differs between the rows of the surrounding vmap."""
    return torch.func.debug_unwrap(value) is not value


def map_leaves(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``fn`` of each leaf of tuples, lists, dicts and records. Torch's own is ten times slower."""
    if isinstance(tree, tuple | list):
        return tuple([map_leaves(fn, *parts) for parts in zip(tree, *others)])
    if isinstance(tree, dict | Record):
        values = {key: map_leaves(fn, tree[key], *(each[key] for each in others)) for key in tree}
        return Record(values, labels_of(tree)) if isinstance(tree, Record) else values
    return fn(tree, *others)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def _refill(tree: Any, leaves: Sequence[Tensor]) -> Any:
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)


class _Follow(TorchFunctionMode):
    """Gives Python the first row's value when it asks for one, and notes which rows share it."""

    def __init__(self, row: Tensor, writable: bool) -> None:
        super().__init__()
        self.row, self.writable = row, writable
        self.agreeing = row.new_ones((), dtype=torch.bool)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in _ESCAPES and is_batched(args[0]):
            value = args[0].reshape(())
            value = value != 0 if fn is Tensor.__bool__ else value
            first = torch.func.debug_unwrap(value).detach().flatten()[0]
            if value.is_floating_point() and first != first.round():
                raise RuntimeError("a continuous value is needed as a Python number")
            self.agreeing = self.agreeing & (value == first)
            return fn(first)
        if fn is torch.linalg.cholesky:  # one row's singular matrix must not stop the others
            root, failed = torch.linalg.cholesky_ex(*args, **(kwargs or {}))
            return root.where(failed[..., None, None] == 0, torch.nan)
        result = fn(*args, **(kwargs or {}))
        if self.writable and fn in _MAKERS and not is_batched(result):
            return self.row.new_empty(result.shape, dtype=result.dtype).copy_(result)
        return result


class Rowwise:
    """``fn`` mapped over the first dimension of its tensor and record arguments.

    Args:
        fn: Returns a tensor or a number, or tuples and dicts of those. With the attribute
            ``batched = True`` it is given all the rows at once.
        resumes: ``fn``'s first result is its first argument with some random draws filled in. A
            row that goes round again keeps them, since drawing afresh would favour the first path.
    """

    def __init__(self, fn: Callable[..., Any], resumes: bool = False) -> None:
        self.fn, self.resumes = fn, resumes
        writing = partial(self._by_path, writable=True)
        self._ways: list[Any] = [self._together, self._by_path, writing, self._one_by_one]
        self._follow: _Follow | None = None

    @property
    def branches(self) -> bool:
        """Whether plain vmap has failed."""
        return self._ways[0] != self._together

    @property
    def loops(self) -> bool:
        """Whether it has come to running one row at a time."""
        return len(self._ways) == 1

    @property
    def agreeing(self) -> Tensor | None:
        """Inside ``fn``: whether this row is still on its own path, if that is in doubt."""
        return None if self._follow is None else self._follow.agreeing

    def __call__(self, *arguments: Record | Tensor) -> Any:
        if getattr(self.fn, "batched", False):
            return self.fn(*arguments)
        inputs, last = _leaves(arguments), [None]

        def one(*rows: Tensor) -> tuple[Tensor, ...]:
            last[0] = self.fn(*_refill(arguments, rows))
            return tuple(
                x if isinstance(x, Tensor) else torch.tensor(x, device=inputs[0].device)
                for x in _leaves(last[0])
            )

        # A real mistake in `fn` fails every way, and is raised by the last, where it reads best.
        for tried, way in enumerate(self._ways):
            try:
                outputs = way(one, inputs)
            except Exception:
                if way == self._ways[-1]:
                    raise
            else:
                del self._ways[:tried]
                return _refill(last[0], outputs)

    def _together(self, one: Flat, inputs: list[Tensor]) -> Sequence[Tensor]:
        return torch.vmap(one, randomness="different")(*inputs)

    def _by_path(self, one: Flat, inputs: list[Tensor], writable: bool = False) -> Sequence[Tensor]:
        def following(*rows: Tensor) -> tuple[Tensor, ...]:
            with _Follow(rows[0], writable) as self._follow:
                return *one(*rows), self._follow.agreeing

        waiting = torch.arange(len(inputs[0]), device=inputs[0].device)
        parts: list[list[Tensor]] = []
        members = []
        try:
            while len(waiting):
                views = [value.view_as(value) for value in inputs]
                *outputs, done = self._together(following, views)
                if not done[0] or len(parts) > _MOST_PATHS:
                    raise RuntimeError("too many paths")
                for view in views:
                    if view.requires_grad and torch.is_grad_enabled():
                        view.register_hook(partial(_only, done))
                parts.append([value[done] for value in outputs])
                members.append(waiting[done])
                inputs = [outputs[0], *inputs[1:]] if self.resumes else inputs
                inputs, waiting = [value[~done] for value in inputs], waiting[~done]
        finally:
            self._follow = None
        order = torch.cat(members).argsort()
        return [torch.cat(values)[order] for values in zip(*parts, strict=True)]

    def _one_by_one(self, one: Flat, inputs: list[Tensor]) -> Sequence[Tensor]:
        results = [one(*row) for row in zip(*inputs)]
        return [torch.stack(values) for values in zip(*results, strict=True)]


def _only(rows: Tensor, gradient: Tensor) -> Tensor:
    """A row on another's path may have computed NaN, which would reach its gradient."""
    return gradient.where(rows.view(-1, *[1] * (gradient.ndim - 1)), 0.0)
