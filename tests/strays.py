"""Finds tensors that are made without ``device=``, on a machine with no GPU."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Divert(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        copies = args and isinstance(args[0], torch.Tensor)
        if function in _device_constructors() and not copies and kwargs.get("device") is None:
            kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs)


class _Refuse(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Tensor) and value.is_meta and value.ndim:
                raise AssertionError(f"{operator} was given a tensor made without device=")
        return operator(*args, **(kwargs or {}))


@contextmanager
def no_strays():
    """Send such tensors to the meta device, and fail when one is used. Build inputs beforehand."""
    with _Divert(), _Refuse():
        yield
