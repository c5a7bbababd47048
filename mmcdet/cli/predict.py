"""Find named classes in pictures, folders and videos."""

import argparse
import sys
from pathlib import Path

from mmcdet.cli.process import add_detector_arguments, load_detector
from mmcdet.errors import UserError
from mmcdet.files import new_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT")
    add_detector_arguments(parser)
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="default: a new output/predict-N"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace predictions in the folder"
    )
    parser.add_argument("--embeddings", action="store_true", help="add each region's vector")
    parser.add_argument("--no-drawing", action="store_true", help="write the JSON files only")


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from mmcdet.inference.inputs import VIDEO_SUFFIXES, expand
    from mmcdet.inference.outputs import DATASET, DRAWN, RESULTS, PredictionWriter

    def skip(error: UserError) -> None:
        tqdm.write(f"skipped: {error}", sys.stderr)
        writer.skipped.append(str(error))

    if not any(path.exists() for path in args.inputs):
        raise UserError(f"{args.inputs[0]}: no such file or folder. Check the path.")
    files = [file for file in expand(args.inputs) if isinstance(file, Path)]
    if args.output:
        taken = [name for name in (RESULTS, DATASET, DRAWN) if (args.output / name).exists()]
        if taken and not args.overwrite:
            raise UserError(f"{args.output} has {taken[0]}. Add --overwrite, or choose another.")
        if any(file.resolve().is_relative_to((args.output / DRAWN).resolve()) for file in files):
            raise UserError(f"Some inputs lie in {args.output / DRAWN}. Choose another --output.")
    detector = load_detector(args)
    names, _ = detector.questions(args.classes, args.threshold)
    folder = args.output or new_folder("predict")
    total = None if any(file.suffix.lower() in VIDEO_SUFFIXES for file in files) else len(files)
    with PredictionWriter(folder, names, draw=not args.no_drawing) as writer:
        found = detector.stream(files, names, args.threshold, args.embeddings, on_error=skip)
        for picture, prediction in tqdm(found, total=total, unit="picture", disable=None):
            writer.add(picture, prediction)
    if not writer.images:
        raise UserError("None of the inputs could be read.")
    skipped = f" {len(writer.skipped):,} files were skipped." * bool(writer.skipped)
    print(f"{writer.num_detections:,} detections in {len(writer.images):,} pictures.{skipped}")
    print(f"Wrote {folder}")
