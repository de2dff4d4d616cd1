"""Rough measurements of raw images, from which fitting starts. Masked pixels are NaN."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

_MAD = 1.4826  # a normal's sd over its median absolute deviation
_HIGH_PASS = np.array([1, -4, 6, -4, 1]) / math.sqrt(70)  # passes white noise, and little of a blob
_HOT, _NEIGHBOURS = 6.0, 0.15  # sds by which a hot pixel stands out; the share that those by it do
_BLOCK = 24  # pixels across which the background is taken to be even
_SIDE = 1024  # of the middle of an image, which is all that is measured
_SCALES = 0.6 * 2 ** (np.arange(27) / 4)


def _filled(plane: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(plane), np.nanmedian(plane), plane)


def _roughness(plane: np.ndarray) -> np.ndarray:
    rows = ndimage.correlate1d(plane, _HIGH_PASS, 0)
    return ndimage.correlate1d(rows, _HIGH_PASS, 1)


def _noise(plane: np.ndarray) -> float:
    rough = np.abs(_roughness(plane))
    return float(_MAD * np.nanmedian(rough) or np.nanmean(rough) or 1e-6)


def hot_pixels(pixels: Tensor) -> Tensor:
    """Those that stand far out from the pixels two steps away, while those beside them do not."""
    found = []
    for plane in pixels.numpy():
        padded, (height, width) = np.pad(_filled(plane), 2, "reflect"), plane.shape
        near, far = (
            [
                padded[2 + y : 2 + y + height, 2 + x : 2 + x + width]
                for y, x in ((0, k), (0, -k), (k, 0), (-k, 0))
            ]
            for k in (1, 2)
        )
        base, noise = sum(far) / 4, _noise(plane[:_SIDE, :_SIDE])
        own, beside = plane - base, sum(near) / 4 - base
        found.append((abs(own) > _HOT * noise) & (abs(beside) < _NEIGHBOURS * abs(own)))
        found[-1] &= abs(own) > 2 * np.maximum(abs(near[0] - near[1]), abs(near[2] - near[3]))
    return torch.from_numpy(np.stack(found))


def level(pixels: Tensor, block: int = _BLOCK, share: float = 0.5) -> Tensor:
    """``[C, H, W]``: a smooth background, from this quantile of each block."""
    channels, height, width = pixels.shape
    down, across = (max(side // block, 1) for side in (height, width))
    blocks = pixels[:, : height // down * down, : width // across * across]
    blocks = blocks.reshape(channels, down, height // down, across, -1).transpose(2, 3).flatten(3)
    ordered = blocks.sort().values  # with NaN last
    coarse = ordered.gather(3, (share * ((~blocks.isnan()).sum(3, keepdim=True) - 1)).long())[
        ..., 0
    ]
    coarse = coarse.where(~coarse.isnan(), coarse.nanmedian())
    return torch.nn.functional.interpolate(coarse[None], (height, width), mode="bilinear")[0]


def light(pixels: Tensor, patch: float) -> Tensor:
    """How much of the objects' light could be wrong together at each pixel: its mean over a
    Gaussian patch, or less at a pixel that has less. Light within the noise counts as 0."""
    squares = (
        (pixels - level(pixels, max(int(30 * patch), _BLOCK), 0.3)).nan_to_num(0.0).square().numpy()
    )
    nearby = ndimage.gaussian_filter(squares, (0, 0.8, 0.8)) - (2 * _noise(_middle(pixels))) ** 2
    own = np.sqrt(nearby.clip(0))
    wide = ndimage.gaussian_filter(own, (0, patch, patch))
    return torch.from_numpy(np.sqrt(np.minimum(own, wide) * wide))


def _middle(image: Tensor) -> np.ndarray:
    top, left = (max((side - _SIDE) // 2, 0) for side in image.shape[1:])
    return image[0, top : top + _SIDE, left : left + _SIDE].numpy().astype(float)


def _transfer(planes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For bands of brightness: their mean, their noise's variance, and their number of pixels."""
    pairs = [(ndimage.uniform_filter(_filled(p), 3), _roughness(p)) for p in planes]
    means, rough = (
        np.concatenate([each[2:-2, 2:-2].ravel() for each in part]) for part in zip(*pairs)
    )
    order = np.flatnonzero(~np.isnan(rough))
    order = order[means[order].argsort()]
    ends = (len(order) * np.array([0.25, 0.5, 0.7, 0.82, 0.9, 0.95, 0.98])).astype(int)
    bands = [band for band in np.split(order, ends)[:-1] if len(band)]
    if not bands:
        raise ValueError("the images are too small, or too heavily masked, to measure their noise")
    variances = [
        np.minimum(rough[b] ** 2, 25 * np.median(rough[b] ** 2) or np.inf).mean() for b in bands
    ]
    return (
        np.array([means[b].mean() for b in bands]),
        np.array(variances),
        np.array([*map(len, bands)]),
    )


def photon_transfer(
    images: list[Tensor], gain: float | None, offset: float | None, read_noise: float, skies: Tensor
) -> dict[str, float]:
    """Whichever of the gain and the offset is not known, from how noise grows with brightness.

    The background is kept within the range of ``skies``, which is the prior's in electrons.
    """
    means, variances, sizes = _transfer([_middle(image) for image in images])
    mean, variance = np.average(means, weights=sizes), np.average(variances, weights=sizes)
    unknown = gain is None
    if gain is None and offset is not None and mean > offset and variance > 0:
        signal = mean - offset
        gain = (signal + math.sqrt(signal**2 + 4 * variance * read_noise**2)) / (2 * variance)
    if gain is None:
        rise = np.ptp(means) > 0 and variances.all()
        slope = np.polyfit(means, variances, 1, w=np.sqrt(sizes) / variances)[0] if rise else 0.0
        if not slope > 0 or offset is not None:
            raise ValueError(
                "these images' noise does not grow with their brightness; give the gain"
            )
        gain = 1 / slope
    if offset is None:
        sky = (variance - (mean - means[0]) / gain) * gain**2 - read_noise**2
        allowed = (
            float(np.clip(sky, *skies.quantile(torch.tensor([0.3, 0.7])).tolist()))
            if not skies.min() <= sky <= skies.max()
            else sky
        )
        if unknown and min(sky, allowed) + read_noise**2 > 0:
            gain *= math.sqrt((allowed + read_noise**2) / (sky + read_noise**2))
        offset = means[0] - allowed / gain
    return {"gain": float(gain), "offset": float(offset)}


@dataclass(frozen=True)
class Blobs:
    """What some images hold, in their own pixel values."""

    level: float  #: of the background
    range: float  #: within which any image's own background lies
    unevenness: float  #: the sd of that across an image
    noise: float  #: its sd on the background
    rounding: float  #: the least that it can be
    gain: float  #: the brightness over which its variance rises by 1
    saturation: float  #: infinite, unless several pixels share the greatest value
    sign: float  #: 1 for bright objects, and -1 for dark ones
    scale: float  #: the sd of a Gaussian that matches them, in pixels
    height: float  #: of a typical one, over the background


def blobs(images: list[Tensor], discs: bool = False) -> Blobs:
    """The scale is the first at which a Laplacian of Gaussian finds a peak of energy beyond the
    noise's; an uneven glow may have a higher one further on. The edges of ``discs`` give the same
    energy at every small scale, so theirs is weighted by the scale."""
    planes = [_middle(image) for image in images]
    noise = float(np.median([_noise(plane) for plane in planes]))
    whole = not any(np.nanmax(plane % 1) for plane in planes)
    rounding = max(0.3 * whole, 1e-4 * max(np.nanmax(p) - np.nanmin(p) for p in planes), 1e-9)
    noise = max(noise, rounding)
    energies, smooth = np.zeros(len(_SCALES)), []
    for plane in planes:
        surface = _filled(plane - level(torch.from_numpy(plane)[None])[0].numpy())
        smooth.append(ndimage.gaussian_filter(surface, 1).ravel())
    sign = math.copysign(1, np.mean(np.concatenate(smooth) ** 3))
    for plane in planes:
        surface = _filled(plane) - np.nanmedian(plane)
        if discs:  # so that one bright blot does not speak for all
            surface = np.arcsinh(surface / (30 * noise)) * 30 * noise
        white = 1.05 * np.mean(_roughness(surface) ** 2)  # a little over the noise's own power
        surface = np.pad(surface, [(0, side) for side in plane.shape], "symmetric")
        power = np.abs(np.fft.rfft2(surface)) ** 2 / surface.size - white
        down, across = np.fft.fftfreq(len(surface)), np.fft.rfftfreq(surface.shape[1])
        rings = (np.hypot(down[:, None], across) * 2048).astype(int).ravel()
        power, square = (
            np.bincount(rings, power.ravel()),
            (math.tau * (np.arange(rings.max() + 1) + 0.5) / 2048) ** 2,
        )
        scaled = _SCALES[:, None] ** 2 * square
        energies += (
            (scaled**2 * np.exp(-scaled)) @ power / _SCALES * (min(plane.shape) > 8 * _SCALES)
        )
    energies *= _SCALES**discs
    rising = np.diff(energies, append=-np.inf) > 0
    peaks = np.flatnonzero(~rising & (energies >= (0.3 if discs else 0.05) * energies.max()))
    scale = float(_SCALES[peaks[0]]) if len(peaks) and energies.max() > 0 else 1.5
    floors, heights = [], []
    for plane in planes:
        surface = sign * ndimage.gaussian_filter(_filled(plane), scale / 2)
        floor = ndimage.gaussian_filter(
            ndimage.minimum_filter(surface, int(10 * scale) + 3), 3 * scale
        )
        floor += np.quantile(surface - floor, 0.25)
        tops = (surface - floor)[surface == ndimage.maximum_filter(surface, int(2 * scale) + 2)]
        floors.append(sign * floor)
        heights.append(1.25 * tops)
    tops, levels = np.concatenate(heights), [float(np.median(floor)) for floor in floors]
    tops = tops[tops > min(max(3 * noise, np.quantile(tops, 0.9) / 8), 0.99 * tops.max())]
    height = max(float(np.median(tops)) if len(tops) else 0.0, 3 * noise)
    means, variances, _ = _transfer(planes)
    slope = float(variances[-1] - variances[0]) / max(means[-1] - means[0], noise)
    slope = max(slope, 0.1 * noise**2 / height)
    # Sharp objects pass for noise and raise that slope. With no offset it would be the second.
    slope = math.sqrt(slope * min(slope, noise**2 / max(means[0], noise)))
    values = torch.cat([image[~image.isnan()] for image in images])
    return Blobs(
        level=float(np.median(levels)),
        range=float(np.ptp(levels)) + height + 10 * noise,
        unevenness=float(np.median([floor.std() for floor in floors])) + noise / 4,
        noise=noise,
        rounding=float(rounding),
        gain=1 / slope,
        saturation=float(values.max()) if (values == values.max()).sum() > 2 else math.inf,
        sign=sign,
        scale=scale,
        height=height,
    )
