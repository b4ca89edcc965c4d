"""Checks, times and tunes the GPU path on random weights, with no network.

Each stage runs in a process of its own, under a time limit, and one failure does not stop the rest. The exit status
is 1 if any stage failed or did not run. A missed speed target is printed, and is not a failure.

Example: make gpu-check ARGS='--only machine,decode --out results'
"""

import math
import signal
import sys
from pathlib import Path

import click

from scripts.gpu_check.catalog import GROUPS, STAGES, choose
from scripts.gpu_check.packages import ROOT, WHEELS
from scripts.gpu_check.run import Run, Settings

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(help=__doc__)
@click.option("--list", "only_list", is_flag=True, help="Lists the stages, and runs none.")
@click.option("--only", multiple=True, metavar="STAGE,...", help="Runs these stages or groups, in this order.")
@click.option("--out", type=FOLDER, help="Results are added to three files here. Default: build/gpu-check.")
@click.option("--limit", type=POSITIVE, metavar="SECONDS", help="For each stage, in place of its own.")
@click.option("--minutes", type=POSITIVE, metavar="MINUTES", help="For the whole run. Default: no limit.")
@click.option("--rehearse", is_flag=True, help="Runs every stage at tiny sizes, needs no GPU, and measures nothing.")
@click.option("--wheels", type=FOLDER, help="From `make gpu-wheels`. Default: build/gpu-wheels.")
@click.option(
    "--tuning",
    type=click.Path(dir_okay=False, resolve_path=True),
    help="Where tile sizes are saved, and read from. Default: the server's default file.",
)
def main(
    only_list: bool,
    only: tuple[str, ...],
    out: Path | None,
    limit: float | None,
    minutes: float | None,
    rehearse: bool,
    wheels: Path | None,
    tuning: str | None,
) -> None:
    if only_list:
        _list_stages()
        return
    names = [name.strip() for text in only for name in text.split(",")]
    try:
        stages = choose(names) if names else list(STAGES)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--only") from error
    if rehearse and tuning:
        raise click.UsageError("a rehearsal tunes nothing, so it takes no --tuning")
    if wheels and not any(wheels.glob("*.whl")):
        raise click.BadParameter(f"{wheels} has no wheels", param_hint="--wheels")

    settings = Settings(
        folder=out or ROOT / "build" / "gpu-check",
        wheels=wheels or WHEELS,
        tuning_file=tuning,
        rehearsal=rehearse,
        stage_seconds=limit,
        run_seconds=60 * minutes if minutes else math.inf,
    )
    try:
        settings.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.BadParameter(str(error), param_hint="--out") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, it ends the stage and prints the summary.
    all_passed = Run(settings).run(stages)
    sys.exit(0 if all_passed else 1)


def _list_stages() -> None:
    for stage in STAGES:
        print(f"{stage.name:<10} {stage.limit:>4.0f} s  {stage.summary}")
    for group, members in GROUPS.items():
        print(f"{group:<18} The group of {', '.join(members)}")


if __name__ == "__main__":
    main()
