"""MP4 and its kin, through PyAV: frames as a player shows them, at their full depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from renderers.files.pictures import Picture, check_size, from_array

#: Only these demuxers see a user's file. Others, such as playlists, open what the file names.
_FORMATS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,ogg,asf,flv,mxf,nut,dv,gif,h264,hevc,yuv4mpegpipe"
)


def durations(path: Path) -> dict[int, float]:
    """The milliseconds for which each frame shows, by its timestamp. Nothing is decoded."""
    with _video(path) as stream:
        packets = (p for p in stream.container.demux(stream) if p.size and not p.is_discard)
        stamps = {packet.pts: packet.duration or 0 for packet in packets}
        if None in stamps or not stamps:
            return {}
        starts, unit = sorted(stamps), float(1000 * stream.time_base)
        spans = pairwise([*starts, starts[-1] + stamps[starts[-1]]])
        return {start: (end - start) * unit for start, end in spans}


def frames(path: Path) -> Iterator[tuple[int | None, np.ndarray | Picture]]:
    """Each frame with its timestamp. The usual 8-bit colour stays an array, which is quicker."""
    with _video(path) as stream:
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()  # costly to set up for each frame
        for packet in stream.container.demux(stream):
            if packet.is_corrupt:
                raise OSError("a packet is incomplete")
            for frame in packet.decode():
                bits = min(frame.format.components[0].bits, 16)
                grey = frame.format.name.startswith("gray")
                kinds = ("gray16le", "rgb48le") if bits > 8 else ("gray", "rgb24")
                array: np.ndarray = converter.reformat(frame, format=kinds[not grey]).to_ndarray()
                array = np.ascontiguousarray(_as_shown(array, frame))
                yield frame.pts, from_array(array >> 16 - bits, 2**bits - 1) if bits > 8 else array


@contextmanager
def _video(path: Path) -> Iterator[Any]:
    try:
        import av
    except ImportError as error:
        raise ValueError("reading it needs PyAV: pip install 'unrender[video]'") from error
    try:
        # An open file, as FFmpeg would take a name with a colon in it for a protocol.
        options = {"format_whitelist": _FORMATS}
        with path.open("rb") as file, av.open(file, "r", container_options=options) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            check_size(max(stream.height * stream.width, 1))
            yield stream
    except av.FFmpegError as error:
        raise OSError(error.strerror) from error


def _as_shown(array: np.ndarray, frame: Any) -> np.ndarray:
    """Apply the display matrix, which takes (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return array
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        array, a, d = array.swapaxes(0, 1), c, b
    return array[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
