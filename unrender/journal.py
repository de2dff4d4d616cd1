"""A long job's results so far, kept beside its outputs.

The journal lets the same command continue after a kill, keeps results out of memory, and knows
which of a folder's files are the job's own to replace::

    with Journal(out, settings, {name: digest, ...}, outputs=["scenes.json"]) as journal:
        for names in batches:
            if not journal.has(names):
                journal.add(names, work(names))
        with journal.writing("scenes.json") as (scratch,):
            write(scratch, journal)  # iterates over the results, in the inputs' order
"""

import errno
import hashlib
import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from unrender.inputs import digest

FORMAT = 1
FILE = ".journal.sqlite"
#: Where files go that 0.1.0 wrote. It kept no digests, so they may have been edited since.
SET_ASIDE = ".replaced"
_TABLES = """
    pragma locking_mode = exclusive;
    begin exclusive;
    create table if not exists job (settings);
    create table if not exists results (name primary key, digest, batch, value);
"""
_FILES = "create table files (name, digest, certain, primary key (name, digest))"


def fingerprint(value: Any) -> str:
    """A short digest of any JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """Results by input name. Only one process may have a folder's journal open.

    A file is replaced or deleted only if the journal holds its digest, and it is not an input.

    Args:
        settings: JSON for everything but the inputs that the results depend on.
        inputs: Each input's name, and a digest of its content.
        outputs: What the job will write in ``folder``.
        overwrite: Drop the same command's earlier results, instead of continuing or refusing.
        output_of: From an input's name to a file that is written for it alone.
        sources: The files that the job reads.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        inputs: Mapping[str, str],
        outputs: Sequence[str],
        overwrite: bool = False,
        *,
        output_of: Callable[[str], str] | None = None,
        sources: Iterable[Path] = (),
    ) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file; the output must be a folder")
        self.folder, self.inputs, self._output_of = folder, inputs, output_of
        self._settings = json.loads(json.dumps({"format": FORMAT, **settings}))
        self._sources = {path.resolve() for path in sources}
        if not (folder / FILE).exists():  # a refusal leaves nothing behind
            self._check([*outputs, *self._own(inputs)], lambda _: None)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._store = sqlite3.connect(folder / FILE, timeout=0.5)
        except sqlite3.Error as error:
            raise ValueError(f"cannot use {folder / FILE}: {error}") from error
        try:
            self._claim(outputs, overwrite)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def _claim(self, outputs: Sequence[str], overwrite: bool) -> None:
        self._store.executescript(_TABLES)
        rows = self._store.execute("select name, digest from results")
        earlier = {json.loads(name): content for name, content in rows}
        job = self._store.execute("select settings from job").fetchone()
        theirs = json.loads(job[0]) if job else {}
        if theirs.get("format", FORMAT) > FORMAT:
            raise ValueError(f"{self.folder} has format {theirs['format']}; upgrade unrender")
        if earlier and theirs.get("command") != self._settings.get("command"):
            raise ValueError(
                f"{self.folder} holds the results of `{theirs.get('command')}`, which another "
                "command never replaces. Choose another --out."
            )
        if not self._store.execute("pragma table_info(files)").fetchone():
            self._store.execute(_FILES)
            paths = {name: self.folder / name for name in (*outputs, *self._own(earlier))}
            found = {name: digest(p) for name, p in paths.items() if earlier and p.is_file()}
            self._store.executemany("insert into files values (?, ?, 0)", found.items())
        self._check([*outputs, *self._own(self.inputs)], self._certainty)
        if overwrite:
            self.discard(self._own(name for name in earlier if name not in self.inputs))
            self._store.execute("delete from results")
        elif earlier and (conflict := self._conflict(theirs, earlier)):
            raise ValueError(
                f"{self.folder} holds {conflict}. "
                "Choose another --out, or pass --overwrite to replace what is there."
            )
        self._store.execute("delete from job")
        self._store.execute("insert into job values (?)", [json.dumps(self._settings)])
        self._store.commit()

    def _conflict(self, theirs: Mapping[str, Any], earlier: Mapping[str, str]) -> str | None:
        for key in self._settings | theirs:
            if self._settings.get(key) != theirs.get(key):
                return f"results from a run that differs in its {key}"
        for name, content in earlier.items():
            if self.inputs.get(name) != content:
                how = "has changed" if name in self.inputs else "is not an input now"
                return f"results for other input ({name} {how})"
        return None

    def _own(self, names: Iterable[str]) -> list[str]:
        """The files that are written for these inputs alone."""
        return list(map(self._output_of, names)) if self._output_of else []

    def _certainty(self, name: str) -> int | None:
        """1 if the file is as we wrote it, 0 if 0.1.0 left it so, and ``None`` if it is neither."""
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            return None
        query = "select certain from files where name = ? and digest = ?"
        row = self._store.execute(query, [name, digest(path)]).fetchone()
        return row[0] if row else None

    def _check(self, names: Iterable[str], certainty: Callable[[str], int | None]) -> None:
        for name in names:
            if not os.path.lexists(path := self.folder / name):
                continue
            if path.resolve() in self._sources:
                raise ValueError(
                    f"{path} is an input, and is never replaced. Choose another --out."
                )
            if certainty(name) is None:
                raise ValueError(
                    f"{path} was not written by this job, or has changed since, so it is never "
                    "replaced. Move it away, or choose another --out."
                )

    def written(self) -> set[str]:
        """The name of every file that this folder's jobs have written."""
        return {name for (name,) in self._store.execute("select name from files")}

    def discard(self, names: Iterable[str]) -> None:
        """Delete those of these files that are as we wrote them, and are not inputs."""
        for name in names:
            path = self.folder / name
            if self._certainty(name) is not None and path.resolve() not in self._sources:
                self._set_aside(name)
                path.unlink(missing_ok=True)

    def _set_aside(self, name: str) -> None:
        if self._certainty(name) == 0:
            target = self.folder / SET_ASIDE / name
            if not (self.folder / SET_ASIDE).exists():
                print(
                    f"unrender: 0.1.0's files are kept in {self.folder / SET_ASIDE}",
                    file=sys.stderr,
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(target)

    @contextmanager
    def writing(self, *names: str) -> Iterator[list[Path]]:
        """Yield scratch paths, which become these files only if the block completes."""
        paths = [self.folder / name for name in names]
        scratches = [path.with_name(f".partial.{path.name}") for path in paths]
        for scratch in scratches:
            scratch.parent.mkdir(parents=True, exist_ok=True)
            scratch.unlink(missing_ok=True)
        try:
            yield scratches
            # The digests go first, so that a file is known to be ours whenever a kill comes.
            with self._store:
                rows = zip(names, map(digest, scratches))
                self._store.executemany("replace into files values (?, ?, 1)", rows)
            self._check(names, self._certainty)
            for name, scratch, path in zip(names, scratches, paths):
                self._set_aside(name)
                scratch.replace(path)
        finally:
            for scratch in scratches:
                scratch.unlink(missing_ok=True)

    def _key(self, names: Sequence[str]) -> str:
        """What identifies a batch of inputs."""
        return fingerprint([self.inputs[name] for name in names])

    def has(self, names: Sequence[str]) -> bool:
        """Whether each of these has its file and a result, from a batch of exactly these."""
        wanted = (self._key(names),)
        done = all(self._get("batch", name) == wanted for name in names)
        return done and all((self.folder / name).exists() for name in self._own(names))

    def add(self, names: Sequence[str], results: Mapping[str, Any]) -> None:
        """Store what a batch gave: JSON for each input that did not fail. It is all or nothing."""
        key = self._key(names)
        rows = [(json.dumps(n), self.inputs[n], key, json.dumps(v)) for n, v in results.items()]
        with self._store:
            self._store.executemany("replace into results values (?, ?, ?, ?)", rows)

    def _get(self, column: str, name: str) -> tuple[str] | None:
        query = f"select {column} from results where name = ?"
        return self._store.execute(query, [json.dumps(name)]).fetchone()

    def get(self, name: str) -> Any:
        """An input's result, or ``None``."""
        return (row := self._get("value", name)) and json.loads(row[0])

    def __iter__(self) -> Iterator[Any]:
        return (result for result in map(self.get, self.inputs) if result is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._store.close()
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # without its extension
        if code == sqlite3.SQLITE_BUSY:
            raise ValueError(f"another run is writing to {self.folder}") from error
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if full or code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise OSError(
                f"cannot write to {self.folder}, whose disk may be full ({error}). "
                "Make room and run the command again, without --overwrite, to continue."
            ) from error
        if isinstance(error, sqlite3.Error):
            raise ValueError(f"cannot use {self.folder / FILE}: {error}") from error
