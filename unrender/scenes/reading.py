"""The pages of a command's image files, each read when it is needed."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tqdm.auto import tqdm

from renderers.files.images import Picture, Stack, open_stack, page_count
from unrender.inputs import Input


class Reader:
    """Keeps the last file open, since finding a stack's pages takes time for each of them."""

    def __init__(self) -> None:
        self._opened = ExitStack()
        self._stacks: dict[Path, Stack] = {}

    def read(self, each: Input) -> Picture:
        if each.path not in self._stacks:
            self.close()
            self._stacks[each.path] = self._opened.enter_context(open_stack(each.path))
        return self._stacks[each.path].page(each.page or 0)

    def close(self) -> None:
        self._stacks.clear()
        self._opened.close()


def pages(files: Sequence[Input]) -> dict[Input, str]:
    """Each page, with a digest. A file that cannot be read is one page, and fails in its turn."""
    found = {}
    for file in tqdm(files, "reading", unit="file", delay=2, leave=False):
        content, count = "", 1
        with suppress(ValueError, OSError):
            content = file.digest()
            count = page_count(file.path)
        for each in file.pages(count):
            found[each] = content if each.page is None else f"{content}[{each.page}]"
    return found


def fault(each: Input, error: Exception) -> str:
    """What is wrong with an input, for a message that has named it."""
    return str(error).replace(f"read {each.path}:", "be read:")
