"""Video as people have it: MP4 and its kin, animations, stacks, folders of frames, and arrays.

A :class:`Clip` is only a name and a source. Its frames are decoded one at a time whenever it is
iterated, so a clip of any length takes the memory of one frame.
"""

import hashlib
import math
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from renderers.files import images, movies, timing
from renderers.files.pictures import Picture

Frame = NDArray[np.uint8]  # [height, width, 3]
Size = tuple[int, int]  # (width, height)
Shown = TypeVar("Shown", Frame, Picture)

MAX_PIXELS = 4096 * 4096
MAX_FRAMES = 1_000_000
EPISODE_FORMAT = 1

MOVIES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"}
MOVIES |= {".3gp", ".flv", ".m2ts", ".mts", ".mxf"}
ARRAYS = {".npy", ".npz"}
_ANNOTATED = re.compile(r".*-[0-9a-f]{6}\.gif")  # the name of a clip that `discover` drew
_DAMAGE = (OSError, EOFError, IndexError, SyntaxError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Clip:
    """A video. ``source`` is a file, a folder of frames, or frames already in memory."""

    name: str
    source: Any
    limit: int | None = None  #: read no more frames than this

    def pictures(self) -> Iterator[Picture]:
        """Every frame in the file's own numbers, at even steps of time.

        Whatever is wrong with the clip is a ValueError naming it.
        """
        return self._checked(images.read)

    def __iter__(self) -> Iterator[Frame]:
        """The same frames as 8-bit RGB."""
        return self._checked(self._to_frame)

    def _checked(self, convert: Callable[[Any], Shown]) -> Iterator[Shown]:
        count, first = 0, None
        try:
            for count, frame in enumerate(map(convert, islice(self._decode(), self.limit)), 1):
                shape = frame.pixels.shape[1:] if isinstance(frame, Picture) else frame.shape[:2]
                size = "{1}×{0}".format(*shape)
                if size != (first := first or size):
                    raise ValueError(f"frame {count - 1} is {size} but the first is {first}")
                if math.prod(shape) > MAX_PIXELS:
                    raise ValueError(
                        f"its {size} frames are over the limit of {MAX_PIXELS:,} pixels"
                    )
                _check_length(count)
                yield frame
        except ValueError as error:
            cause = re.sub(
                f"^cannot read {re.escape(str(self.path))}:", "it is unreadable:", str(error)
            )
            raise ValueError(f"{self.name}: {cause}") from error
        except FileNotFoundError as error:
            raise ValueError(f"{self.name}: there is no such file or folder") from error
        except _DAMAGE as error:
            raise ValueError(f"{self.name}: it is unreadable or cut short ({error})") from error
        if count < 2:
            raise ValueError(f"{self.name}: motion needs two frames or more, and it has {count}")

    @property
    def path(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    @cached_property
    def size(self) -> Size:
        height, width, _ = next(iter(self)).shape
        return width, height

    def digest(self) -> str:
        """A fingerprint of the content. Reading the clip reports any fault, so this does not."""
        total = hashlib.sha256()
        with suppress(ValueError, OSError):
            if isinstance(self.source, Path):
                for path in _stills(self.source) if self.source.is_dir() else [self.source]:
                    with path.open("rb") as file:
                        total.update(hashlib.file_digest(file, "sha256").digest())
            else:
                for frame in self._decode():
                    plain = frame if _is_frame(frame) else images.read(frame).pixels.numpy()
                    total.update(plain.tobytes())
        return total.hexdigest()[:32]

    def resized(self, size: Size) -> Iterator[Frame]:
        return (resize(frame, size) for frame in self)

    def _decode(self) -> Iterator[Any]:
        """Frames in any form that ``images.read`` takes."""
        if self.path is None:
            yield from self.source
        elif self.path.is_dir():
            yield from map(images.read, _stills(self.path))
        elif self.path.suffix.lower() in ARRAYS:
            yield from _read_array(self.path)
        elif _is_image(self.path):
            with images.open_stack(self.path) as stack:
                for index in range(stack.count):
                    yield from repeat(stack.page(index), self._repeats.get(index, 1))
        else:
            for stamp, frame in movies.frames(self.path):
                yield from repeat(frame, self._repeats.get(stamp, 1))

    @cached_property
    def _repeats(self) -> dict[Any, int]:
        """The steps that each of a file's frames lasts, by its index or its timestamp."""
        if _is_image(self.source):
            with images.open_stack(self.source) as stack:
                durations = dict(enumerate(stack.durations() if stack.durations else []))
        else:
            durations = movies.durations(self.source)
        clock = timing.GIF_CLOCK if self.source.suffix.lower() == ".gif" else 1
        counts = timing.repeats(list(durations.values()), clock)
        _check_length(sum(counts))
        return dict(zip(durations, counts))

    @cached_property
    def _brightest(self) -> float:
        return max(float(images.read(frame).pixels.max()) for frame in self._decode())

    def _to_frame(self, source: Any) -> Frame:
        frame = np.asarray(source) if _is_frame(source) else self._narrowed(images.read(source))
        if min(frame.shape[:2]) < 8:
            raise ValueError(
                "its {1}×{0} frames are too small to show anything".format(*frame.shape)
            )
        return frame

    def _narrowed(self, picture: Picture) -> Frame:
        """Cameras fill only the low bits of 16, and floats may be counts. Those in use are kept."""
        white = picture.depth or 1
        if picture.depth is None or picture.depth > 255:
            most = self._brightest
            if math.isfinite(most) and (most > 1.5 * white or 1 < most < white / 4):
                white = 2 ** math.ceil(math.log2(most + 1)) - 1
        planes = images.with_channels(picture.pixels / white, 3)
        if picture.seen is not None or not (planes.min() >= -0.5 and planes.max() <= 1.5):
            raise ValueError("its pixels must be finite, unmasked, and not far below 0")
        if picture.alpha is not None:  # grey shows through, since either extreme may be ink
            planes = 0.5 + (planes - 0.5) * picture.alpha
        return np.asarray(images.to_image(planes))


def find_clips(sources: Any, skip: str | os.PathLike[str] | None = None) -> list[Clip]:
    """The clips in a path, a folder, an array, a :class:`Clip`, or a list of any of them.

    A folder is searched to any depth. Each video, animation and stack in it is a clip, and a folder
    with single images and none of those is itself one.
    An array is ``[frames, height, width(, channels)]``, or a batch of those with channels.
    ``skip`` is a subfolder to leave out, such as the output's.
    """
    if not isinstance(sources, list | tuple) or _holds_frames(sources):
        sources = [sources]
    skipped = None if skip is None else Path(skip).resolve()
    found = [clip for source in sources for clip in _find(source, skipped)]
    if not found:
        raise ValueError("no clips were given")
    if not any(clip.path is None or clip.path.exists() for clip in found):
        raise ValueError(
            f"there is no such file or folder: {', '.join(str(c.path) for c in found)}"
        )
    repeats, seen = Counter(clip.name for clip in found), Counter[str]()
    clips: list[Clip] = []
    for clip in found:
        name = clip.name
        if repeats[name] > 1:
            name = str(clip.source) if isinstance(clip.source, Path) else f"{name}-{len(clips)}"
        seen[name] += 1
        if seen[name] == 1:
            clips.append(Clip(name, clip.source, clip.limit))
    return clips


def resize(frame: Frame, size: Size) -> Frame:
    """Average over boxes when shrinking, which keeps every entity's centroid where it was."""
    if frame.shape[1::-1] == size:
        return frame
    method = Image.Resampling.BOX if size[0] < frame.shape[1] else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(frame).resize(size, method))


def _find(source: Any, skipped: Path | None) -> list[Clip]:
    if isinstance(source, Clip):
        return [source]
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Iterator):
            source = list(source)  # a clip is read more than once
        batch = source if getattr(source, "ndim", 0) == 5 else [source]
        return [Clip("array", frames) for frames in batch]
    path = Path(source)
    if not path.is_dir():
        return _in_file(path, path.name)
    clips = list(_in_folder(path, path, {skipped, *path.resolve().parents}))
    if not clips:
        raise ValueError(f"{path} holds no video, GIF, array or frames")
    return clips


def _in_file(path: Path, name: str) -> list[Clip]:
    if path.suffix.lower() in ARRAYS and _is_batch(path):
        return [Clip(f"{name}[{index}]", each) for index, each in enumerate(_read_array(path))]
    return [Clip(name, path)]


def _is_batch(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                if "format.npy" in archive.namelist():  # an episode, which need not be unpacked
                    return False
        return _read_array(path).ndim == 5
    except (ValueError, *_DAMAGE):
        return False  # reading the clip will say what is wrong with it


def _in_folder(folder: Path, root: Path, passed: set[Path | None]) -> Iterator[Clip]:
    """``passed`` are folders to leave out. It grows, so that no link leads round in a circle."""
    passed.add(folder.resolve())
    children = _children(folder)
    if (
        folder.name == "clips"
        and any(folder.resolve().parent.glob(".journal.*"))
        and folder != root
    ):
        children = [path for path in children if not _ANNOTATED.fullmatch(path.name)]
    files = [path for path in children if not path.is_dir()]
    counts = {path: _page_count(path) for path in files if _is_image(path)}
    stills = [path for path, count in counts.items() if count == 1]
    videos = {path for path in files if path.suffix.lower() in MOVIES | ARRAYS}
    videos |= {path for path, count in counts.items() if count > 1}
    if not videos and stills and len(counts) > 1:
        name = root.resolve().name if folder == root else folder.relative_to(root).as_posix()
        yield Clip(name, folder)
    else:
        for path in files:
            if path in videos or counts.get(path) == 0:
                yield from _in_file(path, path.relative_to(root).as_posix())
    for child in children:
        if child.is_dir() and child.resolve() not in passed:
            yield from _in_folder(child, root, passed)


def _page_count(path: Path) -> int:
    """0 for a file that cannot be read. Reading its clip will say why."""
    try:
        return images.page_count(path)
    except (ValueError, OSError):
        return 0


def _children(folder: Path) -> list[Path]:
    """What is visible in a folder, ordered so that 2 comes before 10."""
    paths = [p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(20), path.name))


def _stills(folder: Path) -> list[Path]:
    return [path for path in _children(folder) if _is_image(path) and not path.is_dir()]


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(tuple(images.SUFFIXES))


def _is_frame(source: Any) -> bool:
    return (
        type(source) in (np.ndarray, np.memmap)
        and source.dtype == np.uint8
        and source.shape[2:] == (3,)
    )


def _holds_frames(items: Any) -> bool:
    first = items[0] if len(items) else None
    shape: tuple[int, ...] = getattr(first, "shape", ())
    return isinstance(first, Image.Image) or len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)


def _check_length(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")


def _read_array(path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r")
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "format" in archive and archive["format"] > EPISODE_FORMAT:
            raise ValueError(f"it has format {archive['format']}; upgrade unrender to read it")
        if "frames" not in archive and len(archive) != 1:
            raise ValueError(f"it holds {sorted(archive)}, and no array called 'frames'")
        return archive["frames" if "frames" in archive else archive.files[0]]


def sample_evenly(frames: Iterable[Frame], most: int) -> list[Frame]:
    """Between half of ``most`` and ``most`` evenly spaced frames, in one pass of unknown length."""
    kept: list[Frame] = []
    stride = 1
    for index, frame in enumerate(frames):
        if index % stride == 0:
            kept.append(frame)
        if len(kept) > most:
            kept, stride = kept[::2], stride * 2
    return kept
