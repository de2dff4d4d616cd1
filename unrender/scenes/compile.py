"""``unrender compile``: train a guide, and save it with the command that made it."""

import argparse
import shlex
from pathlib import Path

import inference
from guides import storage
from inference.learning.training import rank_and_size
from unrender.scenes import loading
from unrender.weights import replaceable


def run(options: argparse.Namespace) -> None:
    scene, out = loading.load_afresh(options.program), options.out
    words = ["unrender", "compile", options.program, "--seed", str(options.seed)]
    words += ["--steps", str(options.steps)] if options.steps else []
    words += ["--backbone", options.backbone] if options.backbone != "cells" else []
    command = shlex.join(words)
    # The checkpoint knows the program's sites, but not how they are drawn.
    checkpoint, note = Path(f"{out}.checkpoint"), out.with_name(f".{out.name}.program")
    first = rank_and_size()[0] == 0
    if first:
        _check_guide(out, command, options.overwrite)
        _claim(checkpoint, note, loading.identity(options.program), options.overwrite)
    settings = {name: getattr(options, name) for name in ("steps", "seed", "device", "backbone")}
    inference.compile(scene, out=out, checkpoint=checkpoint, command=command, **settings)
    if first:
        note.unlink(missing_ok=True)
        print(f"wrote {out}")


def _check_guide(out: Path, command: str, overwrite: bool) -> None:
    if out.is_dir():
        raise ValueError(f"{out} is a folder; --out names the guide's file")
    header = replaceable(out, "guide")
    if header and not overwrite and header["config"]["training"].get("command") != command:
        raise ValueError(
            f"{out} exists, and another command made it. "
            "Choose another --out, or pass --overwrite to replace it."
        )


def _claim(checkpoint: Path, note: Path, program: str, overwrite: bool) -> None:
    if replaceable(checkpoint, "checkpoint"):
        if overwrite:
            checkpoint.unlink()
        elif note.exists() and note.read_text("utf-8") != program:
            raise ValueError(
                f"the program has changed since {checkpoint} was saved. "
                "Choose another --out, or pass --overwrite to start afresh."
            )
    with storage.atomic(note) as scratch:
        scratch.write_text(program, "utf-8")
