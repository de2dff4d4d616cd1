"""Runs a torch function on example tensors, and follows which expression each element holds.

Symbols are kept by storage, so a view or a write through one needs no code here. Where Python
branches on a value, the function runs once for each outcome, and a ``where`` joins the results.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from programs.lowering import functions
from programs.lowering.operators import OPERATORS
from programs.lowering.symbols import Array, Code, NotLowerable, Symbol, Value, each, generate

_MOST_PATHS = 64
_MOST_ELEMENTS = 4096  # in a tensor that depends on an input
_MOST_STATEMENTS = 4000  # numba takes about 2 ms for each
_LEAKS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}


class Tracer(TorchDispatchMode):
    """One run of a function. ``outcomes`` decides its first branches, and later ones are false."""

    def __init__(self, outcomes: Sequence[bool]) -> None:
        super().__init__()
        self.outcomes = outcomes
        self.conditions: list[Symbol] = []
        self._shadows: dict[int, tuple[Tensor, Array]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes over a second

    def input(self, example: Tensor, symbols: Any) -> Tensor:
        """A copy of ``example`` whose elements stand for ``symbols``."""
        tensor = example.detach().clone()
        self._write(tensor, np.array(symbols, object).reshape(tensor.shape))
        return tensor

    def _places(self, tensor: Tensor) -> Any:
        steps = [np.arange(size) * step for size, step in zip(tensor.shape, tensor.stride())]
        return sum(np.ix_(*steps), np.array(tensor.storage_offset()))

    def _shadow(self, tensor: Tensor) -> Array | None:
        return self._shadows.get(tensor.untyped_storage().data_ptr(), (None, None))[1]

    def symbols(self, tensor: Any) -> Array:
        """What each element of a tensor, or a number, stands for."""
        if not isinstance(tensor, Tensor):
            return np.array(float(tensor), object)
        if (shadow := self._shadow(tensor)) is not None:
            return np.asarray(shadow[self._places(tensor)], object)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return tensor.detach().cpu().double().numpy().astype(object)

    def is_symbolic(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or self._shadow(value) is None:
            return False
        return any(isinstance(element, Symbol) for element in self.symbols(value).flat)

    def _write(self, tensor: Tensor, symbols: Any) -> None:
        storage = tensor.untyped_storage()
        if (size := storage.nbytes() // tensor.element_size()) > _MOST_ELEMENTS:
            raise NotLowerable(f"it computes a tensor of {size:,} numbers")
        if self._shadow(tensor) is None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                whole = tensor.detach().as_strided((size,), (1,), 0)
            self._shadows[storage.data_ptr()] = tensor, self.symbols(whole)
        shadow = self._shadows[storage.data_ptr()][1]
        shadow[np.ravel(self._places(tensor))] = np.asarray(symbols, object).ravel()

    def _decide(self, condition: Value) -> bool:
        if not isinstance(condition, Symbol):
            return bool(condition)
        if condition not in self.conditions:
            self.conditions.append(condition)
        turn = self.conditions.index(condition)
        return turn < len(self.outcomes) and self.outcomes[turn]

    def _number(self, tensor: Tensor) -> Any:
        """A value for Python to go on with."""
        symbol = self.symbols(tensor).item()
        if tensor.dtype == torch.bool:
            return self._decide(symbol)
        if symbol.operator != "input" or not (options := symbol.arguments[1]):
            raise NotLowerable("it takes a site's value as a Python number")
        tests = symbol.arguments[2]
        chosen = next(
            (o for o, test in zip(options[:-1], tests) if self._decide(test)), options[-1]
        )
        return float(chosen) if tensor.is_floating_point() else chosen

    def _settled(self, index: Any) -> Any:
        """A mask decides a shape, so each of its elements is a branch."""
        if not self.is_symbolic(index) or index.dtype != torch.bool:
            return index
        return torch.tensor([*map(self._decide, self.symbols(index).flat)]).view(index.shape)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise NotLowerable("it draws random numbers")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        shape_only = name.endswith("_like") or name.startswith("new_") or name == "_unsafe_view"
        shape_only |= operator.is_view or torch.Tag.inplace_view in operator.tags
        if shape_only or all(self._shadow(tensor) is None for tensor in tensors):
            return operator(*args, **kwargs)
        if name == "_local_scalar_dense":
            return self._number(args[0]) if self.is_symbolic(args[0]) else operator(*args)
        if name in ("index", "index_put", "index_put_"):
            args = (args[0], [self._settled(index) for index in args[1]], *args[2:])
        if (found := self._evaluate(name.removesuffix("_"), args, kwargs)) is NotImplemented:
            if operator not in decomposition_table:
                raise NotLowerable(f"there is no rule for torch's {name!r}")
            with self:
                return decomposition_table[operator](*args, **kwargs)
        result = operator(*args, **kwargs)
        for tensor, symbols in zip(tree_leaves(result), found if type(found) is tuple else [found]):
            if tensor.numel():
                self._write(tensor, symbols)
        return result

    def _evaluate(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The symbols of an operator's results, in the order of their elements."""
        if name in ("_to_copy", "copy"):
            source, dtype = args[name == "copy"], kwargs.get("dtype") or args[0].dtype
            return np.broadcast_to(self._cast(source, dtype), args[0].shape)
        if name in ("any", "all") and args[0].dtype != torch.bool:
            return NotImplemented
        if name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1]):
            return self.symbols(args[0])[self._plain(args[1])]
        if name == "index_put":
            if any(map(self.is_symbolic, args[1])) or any(args[3:]):
                return NotImplemented
            written = self.symbols(args[0]).copy()
            written[self._plain(args[1])] = self.symbols(args[2])[()]
            return written
        ignored = ("dtype", "memory_format", "out")
        options = {key: value for key, value in kwargs.items() if key not in ignored}
        arrays = tree_map(lambda x: self.symbols(x) if isinstance(x, Tensor) else x, list(args))
        if name in OPERATORS:
            return OPERATORS[name](*arrays, **options)
        truths = all(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in args)
        rule = (truths and functions.ON_TRUTHS.get(name)) or functions.ELEMENTWISE.get(name)
        if rule is None or (name == "round" and options):
            return NotImplemented
        arrays = [float(x) if isinstance(x, int) else x for x in arrays]
        return each(lambda *values: rule(*values, **options), *arrays)

    def _plain(self, indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
        kinds = [None if i is None else bool if i.dtype == torch.bool else int for i in indices]
        return tuple(
            self.symbols(i).astype(k) if k else slice(None) for i, k in zip(indices, kinds)
        )

    def _cast(self, source: Tensor, dtype: torch.dtype) -> Array:
        symbols = self.symbols(source)
        if dtype == torch.bool and source.dtype != torch.bool:
            return each(functions.truth, symbols)
        if source.is_floating_point() and not dtype.is_floating_point:
            return each(functions.trunc, symbols)
        return symbols


class _Calls(TorchFunctionMode):
    """Rewrites the calls in which torch itself would take a traced value as a Python number."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.is_symbolic = tracer.is_symbolic

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if fn in _LEAKS and self.is_symbolic(args[0]):
            raise NotLowerable("it takes a site's value out of torch")
        if fn is Tensor.__bool__ and self.is_symbolic(args[0]):
            return fn(args[0].bool())
        if fn in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not isinstance(
            args[-1], Tensor
        ):
            parts = tree_leaves(args[-1]) if isinstance(args[-1], list | tuple) else []
            if any(map(self.is_symbolic, parts)):
                like = fn(*args[:-1], tree_map(_zero, args[-1]), **kwargs)
                return torch.stack([torch.as_tensor(p).to(like) for p in parts]).view(like.shape)
        if fn is Tensor.__getitem__:
            parts = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if any(scalars := [self.is_symbolic(p) and not p.ndim for p in parts]):
                shape = args[0][tuple(0 if s else p for p, s in zip(parts, scalars))].shape
                lifted = tuple(p[None] if s else p for p, s in zip(parts, scalars))
                return args[0][lifted].reshape(shape)
        masked = fn is Tensor.__setitem__ and self.is_symbolic(args[1]) and not np.ndim(args[2])
        if masked and args[1].dtype == torch.bool and args[1].shape == args[0].shape:
            args[0].copy_(torch.where(args[1], args[2], args[0]))
            return None
        return fn(*args, **kwargs)


def _zero(value: Any) -> Any:
    return torch.zeros((), dtype=value.dtype).numpy().item() if isinstance(value, Tensor) else value


def discrete(source: str, options: Sequence[int]) -> Symbol:
    """An input that takes one of these values, so that Python may use it as a number."""
    tests: list[Value] = []
    symbol = Symbol("input", source, options, tests)
    tests += [functions.eq(symbol, float(option)) for option in options]
    return symbol


#: Makes its inputs with the tracer, from the examples of this number (0 or 1), and returns what the
#: outputs stand for.
Function = Callable[[Tracer, int], Sequence[Value]]


@dataclass
class _Paths:
    function: Function
    example: int
    runs: int = 0

    def _run(self, outcomes: list[bool]) -> tuple[list[Value], list[Symbol]]:
        if self.runs == _MOST_PATHS:
            raise NotLowerable(f"Python takes over {_MOST_PATHS} paths through it")
        self.runs += 1
        tracer = Tracer(outcomes)
        with torch.no_grad(), pyro.validation_enabled(False), tracer, _Calls(tracer):
            return list(self.function(tracer, self.example)), tracer.conditions

    def joined(self, outcomes: list[bool]) -> list[Value]:
        """The outputs over every path that starts with these outcomes."""
        outputs, conditions = self._run(outcomes)
        for turn in reversed(range(len(outcomes), len(conditions))):
            other = self.joined([*outcomes, *[False] * (turn - len(outcomes)), True])
            pairs = zip(other, outputs, strict=True)
            outputs = [functions.where(conditions[turn], *pair) for pair in pairs]
        return outputs


def _codes(function: Function, after: Code | None) -> Iterator[Code]:
    for example in range(2):
        try:
            yield generate(_Paths(function, example).joined([]), after)
        except NotLowerable:
            raise
        except Exception as error:  # torch has already run it, so the fault is not the function's
            raise NotLowerable(f"it cannot be traced ({error})") from error


def lower(function: Function, after: Code | None = None) -> Code:
    """The function's source. It is traced on two examples, so that a value or a shape that slipped
    into the constants is noticed."""
    code, again = _codes(function, after)
    if code != again:
        raise NotLowerable("what it computes depends on values or shapes outside torch")
    if (size := len(code.uniform) + len(code.varying)) > _MOST_STATEMENTS:
        raise NotLowerable(f"it takes {size:,} operations")
    return code
