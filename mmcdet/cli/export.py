"""Write a checkpoint as an ONNX graph that finds the chosen classes in a picture of any size."""

import argparse
from pathlib import Path

from mmcdet.cli.process import add_detector_arguments, load_detector
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import is_pretrained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_detector_arguments(parser, device="cpu")
    parser.add_argument("--output", type=Path, metavar="F.onnx", help="default: beside the weights")


def run(args: argparse.Namespace) -> None:
    beside = args.weights.with_suffix(".onnx")
    output = args.output or (Path(beside.name) if is_pretrained(args.weights) else beside)
    if output.exists():
        raise UserError(f"{output} exists. Remove it, or choose another --output.")
    from mmcdet.inference.export import export_onnx

    names = export_onnx(*load_detector(args), args.threshold, output)
    print(f"Wrote {output}, which finds {len(names):,} classes.")
