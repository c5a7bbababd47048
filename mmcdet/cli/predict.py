"""Find named classes in pictures, folders and videos."""

import argparse
import itertools
import sys
from pathlib import Path

from mmcdet.cli.process import add_detector_arguments, load_detector
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import new_folder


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
    from mmcdet.inference.outputs import PredictionWriter, check_folder

    skipped: list[str] = []

    def skip(error: UserError) -> None:
        tqdm.write(f"skipped: {error}", sys.stderr)
        skipped.append(str(error))

    if not any(path.exists() for path in args.inputs):
        raise UserError(f"{args.inputs[0]}: no such file or folder. Check the path.")
    files = [file for file in expand(args.inputs) if isinstance(file, Path)]
    if args.output:
        check_folder(args.output, files, args.overwrite, draw=not args.no_drawing)
    detector, classes = load_detector(args)
    names, _ = detector.questions(classes, args.threshold)
    total = None if any(file.suffix.lower() in VIDEO_SUFFIXES for file in files) else len(files)
    found = detector.stream(files, classes, args.threshold, args.embeddings, on_error=skip)
    first = next(found, None)  # earlier predictions stay until there is a new one
    if first is None:
        raise UserError("None of the inputs could be read.")
    folder = args.output or new_folder("predict")
    cap, num_capped = detector.model.detections_per_image, 0
    closest = None
    with PredictionWriter(folder, names, skipped, draw=not args.no_drawing) as writer:
        pairs = itertools.chain([first], found)
        for picture, prediction in tqdm(pairs, total=total, unit="picture", disable=None):
            writer.add(picture, prediction)
            num_capped += len(prediction) == cap
            if (miss := prediction.near_miss) and (not closest or miss.score > closest.score):
                closest = miss
    note = f" {len(skipped):,} files were skipped." * bool(skipped)
    print(f"{writer.num_detections:,} detections in {len(writer.images):,} pictures.{note}")
    if closest and not writer.num_detections:
        label, score, threshold = closest
        print(
            f"Nothing reached the threshold of {threshold:.2g}. The best score below it is "
            f"{score:.3f}, for {label!r}. --threshold T lowers it."
        )
    if num_capped:
        print(
            f"{num_capped:,} reached this model's cap of {cap:,} boxes a picture. "
            "--set TEST.DETECTIONS_PER_IMAGE N raises it."
        )
    print(f"Wrote {folder}")
