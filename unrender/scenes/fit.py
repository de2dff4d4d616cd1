"""``unrender fit``: learn a program's parameters from images. ``infer`` does so too if it must."""

import argparse
import glob
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import inference
from inference.learning import parameters
from inference.learning.training import rank_and_size
from inference.scenes.observations import observe
from programs import ProgramError, Scene
from renderers.files.images import SUFFIXES
from unrender import __version__, inputs
from unrender.inputs import Input
from unrender.journal import fingerprint
from unrender.scenes import loading, reading, report
from unrender.weights import replaceable


class _Unusable(Exception):
    """Its arguments are an input, and what is wrong with it."""


@dataclass
class _Images(Sequence[Any]):
    """Only those that the fit asks for are read."""

    scene: Scene
    pages: list[Input]
    reader: reading.Reader

    def __len__(self) -> int:
        return len(self.pages)

    def __getitem__(self, index: Any) -> Any:
        each = self.pages[index]
        try:
            observe(self.scene, picture := self.reader.read(each))
        except ProgramError:
            raise
        except (ValueError, OSError) as error:
            raise _Unusable(each, reading.fault(each, error)) from error
        return picture


def notes_on(
    command: str, options: argparse.Namespace, pages: Mapping[Input, str]
) -> dict[str, Any]:
    """What a file of parameters records of its making. Fits with the same ``job`` are the same."""
    words = ["unrender", command, options.program, *options.images, "--seed", options.seed]
    job = [__version__, loading.identity(options.program), options.seed, list(pages.values())]
    return {"command": shlex.join(map(str, words)), "seed": options.seed, "job": fingerprint(job)}


def learn(
    scene: Scene, pages: Sequence[Input], notes: Mapping[str, Any], out: Path, afresh: bool
) -> tuple[Scene, dict[str, str]]:
    """The fitted scene, and why any image was left out. Its progress is kept beside ``out``."""
    checkpoint = out.with_name(f".{out.name}.{notes['job']}.checkpoint")
    for old in out.parent.glob(f".{glob.escape(out.name)}.{'[0-9a-f]' * 32}.checkpoint"):
        if afresh or old != checkpoint:
            old.unlink()
    errors: dict[str, str] = {}
    with closing(reading.Reader()) as reader:
        while usable := [each for each in pages if each.name not in errors]:
            images = _Images(scene, usable, reader)
            try:
                fitted = inference.fit(scene, images, seed=notes["seed"], checkpoint=checkpoint)
                return fitted, errors
            except _Unusable as error:
                errors[error.args[0].name] = error.args[1]
    name, fault = next(iter(errors.items()))
    raise ValueError(f"there is no image to fit the parameters to; {name}: {fault}")


def table(scene: Scene) -> str:
    """A line for each parameter, with its standard error."""
    shown = report.params(scene)
    return "\n".join(f"{name:<{max(map(len, shown))}}  {text}" for name, text in shown.items())


def run(options: argparse.Namespace) -> int:
    if rank_and_size()[0] > 0:
        return 0
    scene, out = loading.load_afresh(options.program), options.out
    if not scene.params:
        raise ValueError(f"{options.program} has no pyro.param, so there is nothing to fit")
    if out.is_dir():
        raise ValueError(f"{out} is a folder; --out names the parameters' file")
    header = replaceable(out, parameters.KIND)
    pages = reading.pages(inputs.find(options.images, SUFFIXES))
    notes = notes_on("fit", options, pages)
    if header and not options.overwrite:
        if header["notes"].get("job") != notes["job"]:
            raise ValueError(
                f"{out} exists, and is from another program, seed or set of images. "
                "Choose another --out, or pass --overwrite to replace it."
            )
        print(f"{table(parameters.load_params(scene, out))}\n{out} holds this fit already")
        return 0
    fitted, errors = learn(scene, list(pages), notes, out, options.overwrite)
    print(table(fitted))
    if replaceable(out, parameters.KIND) != header:
        raise ValueError(f"{out} was written during the fit, so it is not replaced")
    parameters.save_params(fitted, out, **notes)
    print(f"wrote {out}")
    for name, error in errors.items():
        print(f"unrender: {name} was left out: {error}", file=sys.stderr)
    return 1 if errors else 0
