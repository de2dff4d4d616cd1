"""Runs a job's batches that its journal still lacks, with a progress bar."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from unrender.inputs import Input
from unrender.journal import Journal
from unrender.spreading import spread


@dataclass
class Batch:
    inputs: Sequence[Input]
    start: int  #: the first one's place among all the inputs

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.inputs]


@dataclass
class Done:
    """What a batch gave, by input name."""

    results: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def digests(inputs: Sequence[Input]) -> dict[str, str]:
    """Each input's digest. That of a file which cannot be opened is empty."""
    found = dict.fromkeys((each.name for each in inputs), "")
    for each in tqdm(inputs, "reading", unit="file", delay=2, leave=False):
        try:
            found[each.name] = each.digest()
        except OSError:
            continue
    return found


def complete(
    journal: Journal,
    inputs: Sequence[Input],
    work: Callable[[Batch], Done],
    *,
    size: int,
    jobs: int,
    label: str,
    unit: str = "image",
) -> dict[str, str]:
    """Fill the journal, and return why each input that failed did so.

    Batches are cut at the same places whatever is done already, and whoever does the work.
    """
    every = (Batch(inputs[start : start + size], start) for start in range(0, len(inputs), size))
    todo = [batch for batch in every if not journal.has(batch.names)]
    errors: dict[str, str] = {}
    earlier = len(inputs) - sum(len(batch.inputs) for batch in todo)
    bar = tqdm(desc=label, total=len(inputs), initial=earlier, unit=unit, mininterval=0.5)
    with bar, closing(spread(work, todo, jobs)) as outcomes:
        for batch, done in zip(todo, outcomes, strict=True):
            journal.add(batch.names, done.results)
            errors |= done.errors
            bar.update(len(batch.inputs))
    return errors
