"""The ``unrender agents`` commands. Each imports what it needs only when it runs."""

import argparse
import sys
from pathlib import Path
from typing import Any

from unrender.agents.worlds import WORLDS
from unrender.options import add_overwrite, add_run_options, number

_MOST_ERRORS = 20  # that are printed


def register(subparsers: Any) -> None:
    summary = "find the agents in video, their goals and their actions"
    group = subparsers.add_parser("agents", help=summary, description=summary.capitalize() + ".")
    commands = group.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Any, summary: str) -> argparse.ArgumentParser:
        name = run.__name__.strip("_")
        parser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        parser.set_defaults(run=run)
        return parser

    count, videos = number(int, 1, 1_000_000), {"nargs": "+", "metavar": "VIDEO_OR_FOLDER"}
    discover = add(_discover, "write tracks, agency, goals, annotated clips and a report")
    discover.add_argument("videos", type=Path, **videos)  # type: ignore[arg-type]
    discover.add_argument("--out", required=True, type=Path, metavar="DIR")
    text = "a file from `train`, or a world's name (default: learn one from these videos)"
    discover.add_argument("--model", metavar="FILE", help=text)

    record = add(_record, "record episodes of a simulated world")
    record.add_argument("world", choices=list(WORLDS))
    record.add_argument("--out", type=Path, metavar="DIR", help="(default: episodes/WORLD)")
    record.add_argument("--episodes", type=count, metavar="N", help="(default: the world's own)")
    record.add_argument("--variant", default="familiar", help="familiar, novel or all-novel")
    text = "the chance of a random action (default: 0)"
    record.add_argument("--noise", type=number(float, 0, 1), default=0.0, help=text)
    record.add_argument("--seed", type=number(int, 0), default=0, help="(default: 0)")

    train = add(_train, "learn a model from the frames of videos or episodes")
    train.add_argument("videos", type=Path, **videos)  # type: ignore[arg-type]
    train.add_argument("--out", required=True, type=Path, metavar="FILE")
    train.add_argument("--parts", choices=["compact", "paper"], default="compact")

    evaluate = add(_evaluate, "score a model's actions and goals on fresh episodes of a world")
    evaluate.add_argument("world", choices=list(WORLDS))
    evaluate.add_argument("--out", required=True, type=Path, metavar="DIR")
    evaluate.add_argument("--model", metavar="FILE", help="(default: the world's shipped model)")
    evaluate.add_argument("--episodes", type=count, metavar="N", help="for each split")

    for parser in (discover, train):
        parser.add_argument(
            "--steps", type=count, metavar="N", help="(default: by the data's size)"
        )
    for parser in (discover, train, evaluate):
        add_run_options(parser)
        add_overwrite(parser)


def _common(options: argparse.Namespace) -> dict[str, Any]:
    names = "seed", "device", "overwrite"
    return {"progress": True, **{name: getattr(options, name) for name in names}}


def _discover(options: argparse.Namespace) -> int:
    from unrender.agents.discovery import Discovery

    out = options.out
    job = Discovery(options.videos, out, options.model, options.steps, **_common(options))
    if count := job.write(out):
        print(f"wrote {out / 'agents.json'} and {out / 'report.html'} for {count} clips")
    for error in list(job.errors.values())[:_MOST_ERRORS]:
        print(f"unrender: {error}", file=sys.stderr)
    if job.errors:
        print(
            f"unrender: {len(job.errors)} of {len(job.clips)} clips have no result", file=sys.stderr
        )
    return 1 if job.errors else 0


def _record(options: argparse.Namespace) -> None:
    from unrender.agents.episodes import record

    out = options.out or Path("episodes", options.world)
    settings = {name: getattr(options, name) for name in ("episodes", "variant", "noise", "seed")}
    print(f"{len(record(options.world, out, progress=True, **settings))} episodes are in {out}")


def _train(options: argparse.Namespace) -> None:
    from unrender.agents.training import train

    steps = f" --steps {options.steps}" if options.steps else ""
    sources = " ".join(path.name for path in options.videos[:3])
    command = (
        f"unrender agents train {sources} --parts {options.parts}{steps} --seed {options.seed}"
    )
    settings = {"parts": options.parts, "steps": options.steps, "command": command}
    train(options.videos, options.out, **settings, **_common(options))
    print(f"wrote {options.out}")


def _evaluate(options: argparse.Namespace) -> None:
    from unrender.agents.evaluation import evaluate, table

    settings = {"model": options.model, "episodes": options.episodes}
    print(table(evaluate(options.world, options.out, **settings, **_common(options))))
    print(f"wrote {options.out / 'scores.json'}")
