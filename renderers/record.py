"""The values that user code receives: one object, a batch of objects, or the world."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor


class Record:
    """Site values by name, as ``record.radius`` or ``record["radius"]``.

    Iterating gives the names. There are no public methods, so that no site can clash with one.
    """

    __slots__ = ("__dict__", "_labels")

    def __init__(
        self, values: Mapping[str, Any], labels: Mapping[str, Sequence[Any]] | None = None
    ) -> None:
        self.__dict__.update(values)
        self._labels = labels or {}

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no site {name!r}; the sites are {list(self)}")

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __repr__(self) -> str:
        return f"Record({self.__dict__})"


def labels_of(record: Record) -> Mapping[str, Sequence[Any]]:
    """The labels of each ``Choice`` site."""
    return record._labels


def select(record: Record, index: Any) -> Record:
    """Index every site's leading dimensions."""
    return Record({name: record[name][index] for name in record}, record._labels)


def flatten(record: Record, dims: int) -> Record:
    """Merge the first ``dims`` dimensions of every site into one."""
    values = {name: record[name][None].flatten(0, dims) for name in record}
    return Record(values, record._labels)


def to_python(record: Record) -> Iterator[Record]:
    """One record for each row, with labels for indices, floats for scalars, tuples for vectors.

    They are made as they are asked for, since many live ones keep the garbage collector busy.
    """
    names = list(record)
    for row in zip(*(_plain(record[name], record._labels.get(name)) for name in names)):
        yield Record(dict(zip(names, row)))


def _plain(values: Tensor, labels: Sequence[Any] | None) -> Iterable[Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(convert, value))
        return value if labels is None else labels[value]

    if values.ndim == 1:
        return values.tolist() if labels is None else map(labels.__getitem__, values.tolist())
    if labels is None and values.ndim == 2 and values.shape[1]:
        return zip(*values.T.tolist())
    return map(convert, values.tolist())
