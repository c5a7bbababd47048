"""Show how runs or evaluations differ in config, data and scores. It changes nothing."""

import argparse
from pathlib import Path

from mmcdet.cli.process import class_list, name_or_mapping, prepare_process
from mmcdet.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="folders of `mmcdet train` or `mmcdet eval`; each is compared with the first",
    )
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument(
        "--dataset",
        type=name_or_mapping,
        metavar="NAME",
        help="the test set, as for `mmcdet eval`, where its labels are not found",
    )
    labels.add_argument("--boxes", metavar="X", help="or its COCO file, or its YOLO or VOC labels")
    parser.add_argument("--images", metavar="DIR", help="the pictures of --boxes")
    parser.add_argument(
        "--novel", type=class_list, metavar="A,B", help="classes of --boxes that were scored apart"
    )


def run(args: argparse.Namespace) -> None:
    if len(args.inputs) < 2:
        raise UserError(f"{args.inputs[0]} has nothing to be compared with. Give a second folder.")
    if not args.boxes and (args.images or args.novel):
        raise UserError("--images and --novel go with --boxes. A built-in data set has its own.")
    from mmcdet.workflows.compare import compare_runs

    prepare_process(quiet=True)
    own = {"boxes": args.boxes, "images": args.images or "", "novel": args.novel or []}
    print(compare_runs(args.inputs, own if args.boxes else args.dataset))
