"""Write boxes or captions as training would read them: as COCO JSON, YOLO or Pascal VOC."""

import argparse
from pathlib import Path

from mmcdet.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--boxes", metavar="X", help="anything that `train --boxes` takes")
    given.add_argument("--captions", metavar="X", help="anything that `train --captions` takes")
    parser.add_argument("--images", required=True, metavar="DIR", help="their pictures")
    parser.add_argument(
        "--output", type=Path, required=True, help="a new file; for yolo and voc, a new folder"
    )
    parser.add_argument(
        "--format", choices=["coco", "yolo", "voc"], default="coco", help="default: coco"
    )
    parser.add_argument(
        "--split",
        default="all",
        help="of a data.yaml or VOC's ImageSets, such as val; default: all",
    )


def run(args: argparse.Namespace) -> None:
    if args.captions and (args.format != "coco" or args.split != "all"):
        raise UserError("--format and --split go with --boxes. Captions are written as COCO JSON.")
    output = args.output.resolve()
    is_empty_folder = output.is_dir() and not any(output.iterdir()) and output != Path.cwd()
    if output.exists() and not (is_empty_folder and args.format != "coco"):
        raise UserError(f"{args.output} exists. Remove it, or choose another --output.")

    from mmcdet.data.builtin.catalog import check_present, resolve_spec
    from mmcdet.data.datasets import load_captions, load_test_boxes
    from mmcdet.data.formats import writers

    spec = resolve_spec({key: vars(args)[key] for key in ("boxes", "captions", "images", "split")})
    check_present([spec])
    if args.boxes:  # with its crowds and its empty pictures, which scoring needs
        dataset = load_test_boxes(spec, with_masks=args.format == "coco")
        boxes = sum(category["boxes"] for category in dataset.categories)
        summary = f"{boxes:,} boxes of {len(dataset.categories):,} classes"
    else:
        dataset = load_captions(spec, parse=False)
        summary = f"{sum(len(record['captions']) for record in dataset.records):,} captions"
    write = {"coco": writers.write_coco, "yolo": writers.write_yolo, "voc": writers.write_voc}
    write[args.format](dataset, output)
    print(f"Wrote {args.output}: {summary} in {len(dataset.records):,} pictures.")
    if args.captions and any((left_out := dataset.records.header["left_out"]).values()):
        missing, uncaptioned = (left_out.get(key, 0) for key in ("missing", "uncaptioned"))
        print(f"{missing:,} pictures are missing, and {uncaptioned:,} have no caption.")
