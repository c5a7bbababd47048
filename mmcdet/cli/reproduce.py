"""Run the rows of one of the papers' tables, and set our figures beside the paper's."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

from mmcdet.cli.process import add_overrides
from mmcdet.utils.errors import UserError
from mmcdet.workflows.reproduce.tables import SCALES, read_table, table_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", nargs="?", metavar="NAME", help="such as mmcdet/table6")
    parser.add_argument("--list", action="store_true", help="show every table")
    parser.add_argument("--scale", choices=SCALES, default="full", help="mini: a small COCO")
    parser.add_argument("--only", metavar="WORD", help="only the columns whose title has this word")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="average seeds 0 to N-1")
    parser.add_argument("--dry-run", action="store_true", help="print the commands still to be run")
    parser.add_argument("--output", type=Path, default=Path("output/reproduce"), metavar="DIR")
    parser.add_argument("--num-gpus", type=int, default=1, metavar="N", help="for each command")
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    if args.list or not args.table:
        for name in table_files():
            print(f"{name:<18} {read_table(name).title}")
        return
    from mmcdet.config import load_config
    from mmcdet.data.builtin.catalog import check_present
    from mmcdet.data.sources import starting_files
    from mmcdet.utils.files import replacing
    from mmcdet.utils.output_folder import OutputFolder, starts_with
    from mmcdet.workflows.reproduce import render
    from mmcdet.workflows.reproduce.jobs import plan_cell

    table, folder = read_table(args.table), args.output / args.scale
    load_config(None, args.overrides)  # refuses a mistyped key
    columns = [c for c in table.columns if (args.only or "").lower() in c.name.lower()]
    if not columns:
        raise UserError(
            f"--only {args.only}: the columns are {', '.join(c.name for c in table.columns)}."
        )
    if args.seeds < 1 or (args.seeds > 1 and "SEED" in args.overrides[::2]):
        raise UserError("--seeds counts from 1, and takes the place of SEED.")
    seeds = [["SEED", str(seed)] for seed in range(args.seeds)] if args.seeds > 1 else [[]]
    by_seed = [
        {
            (row.name, column.name): plan_cell(
                table, row, column, args.scale, folder / "runs", [*args.overrides, *seed]
            )
            for row in table.rows
            for column in columns
        }
        for seed in seeds
    ]
    cells = [cell for own in by_seed for cell in own.values() if cell]
    jobs = {job.folder: job for cell in cells for job in cell.jobs}
    waiting = [job for job in jobs.values() if not job.results.exists()]
    gpus = ["--num-gpus", str(args.num_gpus)] * (args.num_gpus > 1)
    commands = [["mmcdet", job.arguments[0], *gpus, *job.arguments[1:]] for job in waiting]
    if args.dry_run:
        print(f"# {len(waiting)} of {len(jobs)} commands are still to be run, in this order.")
        print("\n".join(map(shlex.join, commands)))
        return

    first = [job.cfg for job in waiting if job.cfg and "MODEL.WEIGHTS" not in job.arguments]
    weights = [file for cfg in first for file in starting_files(cfg)]
    check_present((spec for job in waiting for spec in job.inputs), weights)
    for job in jobs.values():
        job.check_reusable()
    stem = folder / table.name.replace("/", "-")
    openings = {f"{stem.name}.md": f"# {table.name}: ", f"{stem.name}.csv": "row,column,quoted,"}
    written = [name for name, text in openings.items() if starts_with(folder / name, text)]
    output = OutputFolder(folder, f"reproduce {table.name}", lambda _: written)
    output.check(openings)
    output.record()
    for number, command in enumerate(commands, start=1):
        print(f"\n[{number}/{len(commands)}] {shlex.join(command)}", flush=True)
        if subprocess.run([sys.executable, "-m", *command], check=False).returncode:
            raise UserError("That command failed. Mend the cause, and run this again to go on.")

    figures = render.measure(by_seed)
    text = render.markdown(table, columns, args.scale, by_seed, figures)
    output.record(*openings)
    with replacing(stem.with_suffix(".md")) as scratch:
        scratch.write_text(text, encoding="utf-8")
    render.write_csv(stem.with_suffix(".csv"), table, columns, figures)
    print(f"\n{text}\nWrote {stem}.md and {stem}.csv")
