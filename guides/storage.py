"""Weight files: safetensors with a JSON header, written atomically and never unpickled."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT = 1
SHIPPED = Path(__file__).parent / "weights"

PathLike = str | os.PathLike[str]


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block completes."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def save(path: PathLike, kind: str, tensors: Mapping[str, Tensor], **header: Any) -> None:
    """Write ``tensors``. ``kind`` says what they are, and ``header`` is any JSON."""
    packed = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    metadata = {"unrender": json.dumps({"format": FORMAT, "kind": kind, **header})}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(packed, metadata))


def load(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and header of a file that :func:`save` wrote with this ``kind``."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("unrender", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a complete safetensors file: {error}") from error
    if header.get("kind") != kind:
        found = header.get("kind", "another program's weights")
        raise ValueError(f"{path} is not a {kind} file; it holds: {found}")
    if header["format"] > FORMAT:
        raise ValueError(f"{path} has format {header['format']}; upgrade unrender to read it")
    return tensors, header
