"""``unrender compile``: train a guide, and save it with the command that made it."""

import argparse
import shlex
from pathlib import Path

import inference
from guides import storage
from inference.learning.training import rank_and_size
from unrender.scenes import loading


def run(options: argparse.Namespace) -> None:
    scene, out = loading.load(options.program), options.out
    words = ["unrender", "compile", options.program, "--seed", str(options.seed)]
    words += ["--steps", str(options.steps)] if options.steps else []
    words += ["--backbone", options.backbone] if options.backbone != "cells" else []
    command = shlex.join(words)
    if out.is_dir():
        raise ValueError(f"{out} is a folder; --out names the guide's file")
    if out.exists() and not options.overwrite and _made_by(out) != command:
        raise ValueError(
            f"{out} exists, and another command made it. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    settings = {name: getattr(options, name) for name in ("steps", "seed", "device", "backbone")}
    inference.compile(scene, out=out, command=command, **settings)
    if rank_and_size()[0] == 0:
        print(f"wrote {out}")


def _made_by(path: Path) -> str | None:
    try:
        return storage.load(path, "guide")[1]["config"]["training"].get("command")
    except ValueError:
        return None
