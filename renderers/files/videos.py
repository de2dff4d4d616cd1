"""Video as people have it: MP4 and its kin, GIF, folders of frames, and arrays.

A :class:`Clip` is only a name and a source. Its frames are decoded one at a time whenever it is
iterated, so a clip of any length takes the memory of one frame.
"""

import hashlib
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from renderers.files import images

Frame = NDArray[np.uint8]  # [height, width, 3]
Size = tuple[int, int]  # (width, height)

MAX_PIXELS = 4096 * 4096
MAX_FRAMES = 1_000_000
EPISODE_FORMAT = 1

MOVIES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"}
ANIMATIONS = {".apng", ".gif"}
ARRAYS = {".npy", ".npz"}
STILLS = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_DAMAGE = (OSError, EOFError, IndexError, SyntaxError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class Clip:
    """A video. ``source`` is a file, a folder of frames, or frames already in memory."""

    name: str
    source: Any
    limit: int | None = None  #: read no more frames than this

    def __iter__(self) -> Iterator[Frame]:
        """Every frame as 8-bit RGB. Whatever is wrong with the clip is a ValueError naming it."""
        count, shape = 0, None
        try:
            for count, frame in enumerate(islice(self._decode(), self.limit), 1):
                shape = shape or frame.shape
                if frame.shape != shape:
                    sizes = [f"{width}×{height}" for height, width, _ in (frame.shape, shape)]
                    raise ValueError(f"frame {count - 1} is {sizes[0]} but the first is {sizes[1]}")
                _check_size(*shape[:2])
                if count > MAX_FRAMES:
                    raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
                yield frame
        except (ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"{self.name}: {error}") from error
        except _DAMAGE as error:
            raise ValueError(f"{self.name}: it is unreadable or cut short ({error})") from error
        if count < 2:
            raise ValueError(f"{self.name}: motion needs two frames or more, and it has {count}")

    @cached_property
    def size(self) -> Size:
        height, width, _ = next(iter(self)).shape
        return width, height

    def digest(self) -> str:
        """A fingerprint of the content. Reading the clip reports any fault, so this does not."""
        total = hashlib.sha256()
        with suppress(ValueError, OSError):
            if isinstance(self.source, Path):
                for path in (
                    _children(self.source, STILLS) if self.source.is_dir() else [self.source]
                ):
                    with path.open("rb") as file:
                        total.update(hashlib.file_digest(file, "sha256").digest())
            else:
                for frame in self:
                    total.update(frame.tobytes())
        return total.hexdigest()[:32]

    def resized(self, size: Size) -> Iterator[Frame]:
        return (resize(frame, size) for frame in self)

    def _decode(self) -> Iterator[Frame]:
        if not isinstance(self.source, Path):
            return map(_to_frame, self.source)
        if self.source.is_dir():
            return (_read_still(path) for path in _children(self.source, STILLS))
        suffix = self.source.suffix.lower()
        if suffix in ARRAYS:
            return map(_to_frame, _read_array(self.source))
        return (_read_animation if suffix in ANIMATIONS | STILLS else _read_movie)(self.source)


def find_clips(sources: Any, skip: str | os.PathLike[str] | None = None) -> list[Clip]:
    """The clips in a path, a folder, an array, a :class:`Clip`, or a list of any of them.

    A folder is searched to any depth. One that holds still images and no videos is itself a clip.
    An array is ``[frames, height, width(, channels)]``, or a batch of those with channels.
    ``skip`` is a subfolder to leave out, such as the output's.
    """
    if not isinstance(sources, list | tuple) or _holds_frames(sources):
        sources = [sources]
    skipped = None if skip is None else Path(skip).resolve()
    found = [clip for source in sources for clip in _find(source, skipped)]
    if not found:
        raise ValueError("no clips were given")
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
    if not path.exists():
        raise ValueError(f"there is no such file or folder: {path}")
    if not path.is_dir():
        return _in_file(path, path.name)
    clips = list(_in_folder(path, path, skipped))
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


def _in_folder(folder: Path, root: Path, skipped: Path | None) -> Iterator[Clip]:
    videos = _children(folder, MOVIES | ANIMATIONS | ARRAYS)
    for path in videos:
        yield from _in_file(path, path.relative_to(root).as_posix())
    if not videos and len(_children(folder, STILLS)) > 1:
        name = root.resolve().name if folder == root else folder.relative_to(root).as_posix()
        yield Clip(name, folder)
    for child in _children(folder):
        results = child.name == "clips" and any(folder.glob(".journal.*"))  # from an earlier run
        if not results and child.resolve() != skipped and not child.is_symlink():
            yield from _in_folder(child, root, skipped)


def _children(folder: Path, suffixes: set[str] | None = None) -> list[Path]:
    """Visible files with these suffixes, or subfolders, ordered so that 2 comes before 10."""
    paths = [
        path
        for path in folder.iterdir()
        if not path.name.startswith((".", "__MACOSX", "@eaDir"))
        and (path.suffix.lower() in suffixes and path.is_file() if suffixes else path.is_dir())
    ]
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(20), path.name))


def _holds_frames(items: Any) -> bool:
    first = items[0] if len(items) else None
    shape: tuple[int, ...] = getattr(first, "shape", ())
    return isinstance(first, Image.Image) or len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"its {width}×{height} frames are over the limit of {MAX_PIXELS:,} pixels")
    if min(height, width) < 8:
        raise ValueError(f"its {width}×{height} frames are too small to show anything")


def _read_still(path: Path) -> Frame:
    with Image.open(path) as image:
        return _to_frame(image)


def _read_array(path: Path) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r")
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "format" in archive and archive["format"] > EPISODE_FORMAT:
            raise ValueError(f"it has format {archive['format']}; upgrade unrender to read it")
        if "frames" not in archive and len(archive) != 1:
            raise ValueError(f"it holds {sorted(archive)}, and no array called 'frames'")
        return archive["frames" if "frames" in archive else archive.files[0]]


def _read_animation(path: Path) -> Iterator[Frame]:
    """Writers merge equal neighbours into one long frame, so long frames are repeated again."""
    with Image.open(path) as image:
        _check_size(image.height, image.width)
        durations = [frame.info.get("duration") or 0 for frame in ImageSequence.Iterator(image)]
        tick = max(Counter(sorted(durations)).most_common(1)[0][0], 1)
        for frame, duration in zip(ImageSequence.Iterator(image), durations):
            yield from [_to_frame(frame)] * max(1, round(duration / tick))


def _read_movie(path: Path) -> Iterator[Frame]:
    try:
        import av
    except ImportError as error:
        raise ValueError("reading it needs PyAV: pip install 'unrender[video]'") from error
    try:
        # An open file, as FFmpeg would take a name with a colon in it for a protocol.
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            _check_size(stream.height, stream.width)
            converter = av.video.reformatter.VideoReformatter()  # costly to set up for each frame
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise OSError("a packet is incomplete")
                for frame in packet.decode():
                    pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                    yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
    except av.FFmpegError as error:
        raise OSError(error.strerror) from error


def _to_frame(pixels: Any) -> Frame:
    """Any image as 8-bit RGB. Grey shows through transparency, since either extreme may be ink."""
    if isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.shape[2:] == (3,):
        return np.asarray(pixels)
    picture = images.read(pixels)
    planes = images.with_channels(picture.scaled(), 3)
    if picture.seen is not None or not (planes.min() >= -0.5 and planes.max() <= 1.5):
        raise ValueError("its pixels must be integers from 0, or finite floats from 0 to 1")
    if picture.alpha is not None:
        planes = 0.5 + (planes - 0.5) * picture.alpha
    return np.asarray(images.to_image(planes))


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
