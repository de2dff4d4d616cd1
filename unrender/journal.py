"""A long job's results so far, kept beside its outputs.

The journal lets the same command continue after a kill, keeps results out of memory, and knows
whose results a folder holds::

    with Journal(out, settings, {name: digest, ...}, outputs=["scenes.json"]) as journal:
        for names in batches:
            if not journal.has(names):
                journal.add(names, work(names))
        write(journal)  # iterates over the results, in the inputs' order
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

FORMAT = 1
FILE = ".journal.sqlite"


def fingerprint(value: Any) -> str:
    """A short digest of any JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """Results by input name. Only one process may have a folder's journal open.

    Args:
        settings: JSON for everything but the inputs that the results depend on.
        inputs: Each input's name, and a digest of its content.
        outputs: What the job will write in ``folder``.
        overwrite: Drop results for other inputs or settings, instead of refusing to start.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        inputs: Mapping[str, str],
        outputs: Sequence[str],
        overwrite: bool = False,
    ) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file; the output must be a folder")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.inputs = folder, inputs
        self._settings = json.loads(json.dumps({"format": FORMAT, **settings}))
        #: What ``overwrite`` dropped of an earlier run of the same command, and this one lacks.
        self.dropped: list[str] = []
        is_new = not (folder / FILE).exists()
        if is_new and not overwrite:
            self._refuse(self._foreign(outputs))
        try:
            self._store = sqlite3.connect(folder / FILE, timeout=0.5)
            try:
                self._claim(outputs, overwrite)
            except BaseException:
                self._store.close()
                raise
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise ValueError(f"another run is writing to {folder}") from error
            raise ValueError(f"cannot use {folder / FILE}: {error}") from error

    def _claim(self, outputs: Sequence[str], overwrite: bool) -> None:
        self._store.executescript("""
            pragma locking_mode = exclusive;
            begin exclusive;
            create table if not exists job (settings);
            create table if not exists results (name primary key, digest, batch, value);
        """)
        rows = self._store.execute("select name, digest from results")
        earlier = {json.loads(name): digest for name, digest in rows}
        job = self._store.execute("select settings from job").fetchone()
        theirs = json.loads(job[0]) if job else {}
        conflict = None
        if earlier:
            conflict = self._conflict(theirs, earlier)
        elif theirs != self._settings:
            conflict = self._foreign(outputs)
        if not overwrite:
            self._refuse(conflict)
        if conflict and theirs.get("command") == self._settings.get("command"):
            self.dropped = [name for name in earlier if name not in self.inputs]
        if conflict:
            self._store.execute("delete from results")
        self._store.execute("delete from job")
        self._store.execute("insert into job values (?)", [json.dumps(self._settings)])
        self._store.commit()

    def _foreign(self, outputs: Sequence[str]) -> str | None:
        there = [name for name in outputs if (self.folder / name).exists()]
        return f"{there[0]} from an earlier run" if there else None

    def _conflict(self, theirs: Mapping[str, Any], earlier: Mapping[str, str]) -> str | None:
        for key in self._settings | theirs:
            if self._settings.get(key) != theirs.get(key):
                return f"results from a run that differs in its {key}"
        for name, digest in earlier.items():
            if self.inputs.get(name) != digest:
                how = "has changed" if name in self.inputs else "is not an input now"
                return f"results for other input ({name} {how})"
        return None

    def _refuse(self, conflict: str | None) -> None:
        if conflict:
            raise ValueError(
                f"{self.folder} holds {conflict}. "
                "Choose another --out, or pass --overwrite to replace what is there."
            )

    def _key(self, names: Sequence[str]) -> str:
        """What identifies a batch of inputs."""
        return fingerprint([self.inputs[name] for name in names])

    def has(self, names: Sequence[str]) -> bool:
        """Whether each of these has a result, from a batch of exactly these."""
        wanted = (self._key(names),)
        return all(self._get("batch", name) == wanted for name in names)

    def add(self, names: Sequence[str], results: Mapping[str, Any]) -> None:
        """Store what a batch gave: JSON for each input that did not fail. It is all or nothing."""
        key = self._key(names)
        rows = [(json.dumps(n), self.inputs[n], key, json.dumps(v)) for n, v in results.items()]
        with self._store:
            self._store.executemany("replace into results values (?, ?, ?, ?)", rows)

    def forget(self, names: Sequence[str]) -> None:
        """Have these done again."""
        with self._store:
            rows = [[json.dumps(name)] for name in names]
            self._store.executemany("update results set batch = null where name = ?", rows)

    def _get(self, column: str, name: str) -> tuple[str] | None:
        query = f"select {column} from results where name = ?"
        return self._store.execute(query, [json.dumps(name)]).fetchone()

    def __iter__(self) -> Iterator[Any]:
        for name in self.inputs:
            if row := self._get("value", name):
                yield json.loads(row[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._store.close()
