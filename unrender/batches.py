"""Runs a job's batches that its journal still lacks, with a progress bar."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from unrender.inputs import Input
from unrender.journal import Journal
from unrender.spreading import spread, threads_for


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
    files: dict[str, bytes] = field(default_factory=dict)  #: by their paths in the output folder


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
    every = [Batch(inputs[start : start + size], start) for start in range(0, len(inputs), size)]
    todo = [batch for batch in every if not journal.has(batch.names)]
    errors: dict[str, str] = {}
    earlier = len(inputs) - sum(len(batch.inputs) for batch in todo)
    bar = tqdm(desc=label, total=len(inputs), initial=earlier, unit=unit, mininterval=0.5)
    # Small images keep the cores busy a batch each, while a large one needs them all.
    threads = threads_for(len(every)) if 1 in (size, len(every)) else 1
    with bar, closing(spread(work, todo, jobs, threads)) as outcomes:
        for batch, done in zip(todo, outcomes, strict=True):
            with journal.writing(*done.files) as scratches:
                for scratch, content in zip(scratches, done.files.values()):
                    scratch.write_bytes(content)
            journal.add(batch.names, done.results)
            errors |= done.errors
            bar.update(len(batch.inputs))
    return errors
