"""`mmcdet predict`'s folder, written as the detections come. docs/predicting.md describes it."""

import contextlib
import io
import json
import shutil
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from mmcdet.evaluation.detections import encode_masks
from mmcdet.inference.detector import Prediction
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import append_to_json_list, read_json, replacing
from mmcdet.utils.output_folder import RECORD, OutputFolder, starts_with

RESULTS, DATASET, DRAWN = "predictions.json", "annotations.json", "drawn"
DESCRIPTION = "Model-labelled by mmcdet"
VIDEO_TICKS = 90_000  # a second
LONGEST_STEM = 200  # bytes; file systems allow a name 255
LONGEST_JPEG_SIDE = 65_500


def _folders(path: Path) -> tuple[OutputFolder, OutputFolder]:
    """The drawings have a record of their own, so a later search of `path` leaves them out."""
    is_unrecorded = not (path / RECORD).exists() and starts_with(
        path / DATASET, json.dumps({"info": {"description": DESCRIPTION}}).removesuffix("}}")
    )
    images = read_json(path / DATASET).get("images", []) if is_unrecorded else []
    # Its annotations are the results file's very bytes, unless someone has corrected them.
    is_unedited = (
        is_unrecorded
        and (path / RESULTS).is_file()
        and (path / DATASET).read_bytes().endswith((path / RESULTS).read_bytes() + b"}\n")
    )
    drawings = [Path(image["drawn"]).name for image in images if "drawn" in image]
    return (
        OutputFolder(
            path, "predict", lambda _: [RESULTS] * is_unrecorded + [DATASET] * is_unedited
        ),
        OutputFolder(path / DRAWN, "predict", lambda _: drawings),
    )


def check_folder(path: Path, inputs: Sequence[Path], overwrite: bool, draw: bool) -> None:
    """Writes nothing."""
    output, drawn = _folders(path)
    output.check([RESULTS, DATASET])
    if not overwrite:
        output.check_unused()
        drawn.check_unused()
    home = drawn.path.resolve()
    if any(file.resolve().is_relative_to(home) for file in inputs):
        raise UserError(f"Some inputs lie in {drawn.path}. Choose another --output.")
    if draw and not (drawn.path / RECORD).exists():
        drawn.check([])
        if not drawn.files() and any(drawn.path.glob("*")):
            raise UserError(
                f"{drawn.path} was not written by `mmcdet predict`. Move it, or choose another "
                "--output."
            )


class PredictionWriter(contextlib.AbstractContextManager["PredictionWriter"]):
    """Whatever ends the job, the files are closed whole, with all that was found until then."""

    def __init__(
        self, folder: Path, classes: Sequence[str], skipped: list[str], draw: bool
    ) -> None:
        """Removes the folder's earlier predictions. `skipped` is read at the end."""
        self.folder = folder
        self.classes = classes
        self.draw = draw
        self.images: list[dict[str, Any]] = []
        self.skipped = skipped
        self.num_detections = 0
        self._video: _VideoWriter | None = None
        self._output, self._drawn = _folders(folder)
        for own in (self._output, self._drawn):
            if files := own.files():
                own.remove(files)
        self._output.record(RESULTS, DATASET)
        self._drawn_names = {path.name.lower() for path in self._drawn.path.glob("*")}
        with replacing(folder / RESULTS) as scratch:
            scratch.write_text("[\n]\n")

    def add(self, picture: Image.Image, found: Prediction) -> None:
        assert found.path is not None
        where: dict[str, Any] = {"file_name": str(found.path)}
        if found.frame is not None:
            where |= {"frame": found.frame, "seconds": found.origin.seconds}
        image_id = len(self.images) + 1
        rows = []
        masks = encode_masks(found.masks) if found.masks is not None and len(found) else None
        for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            row = {
                "id": self.num_detections + index + 1,
                "image_id": image_id,
                "category_id": int(found.class_ids[index]) + 1,
                "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
                "score": round(float(found.scores[index]), 5),
                "area": round((right - left) * (bottom - top), 2),
                "iscrowd": 0,
                "category_name": found.labels[index],
                **where,
            }
            if masks:
                row["segmentation"] = masks[index]
            if found.embeddings is not None:
                row["embedding"] = found.embeddings[index].astype(float).round(6).tolist()
            rows.append(row)
        append_to_json_list(self.folder / RESULTS, rows)
        self.num_detections += len(rows)
        self.images.append(
            {"id": image_id, **where, "height": picture.height, "width": picture.width}
        )
        if self.draw:
            self._add_drawing(found.draw(picture), found, found.path)

    def _add_drawing(self, drawn: Image.Image, found: Prediction, source: Path) -> None:
        if not found.frame:
            self._close_video()
        if found.frame is None:
            fits_jpeg = max(drawn.size) <= LONGEST_JPEG_SIDE
            encoded = io.BytesIO()  # into a file, Pillow does not notice a write that falls short
            drawn.save(encoded, "jpeg" if fits_jpeg else "png", quality=90)
            path = self._unused_path(source, ".jpg" if fits_jpeg else ".png")
            with replacing(path) as scratch:
                scratch.write_bytes(encoded.getbuffer())
            self.images[-1]["drawn"] = f"{DRAWN}/{path.name}"
            return
        if self._video is None:
            path = self._unused_path(source, ".mp4")
            self._video = _VideoWriter(path, drawn.size, found.origin.frame_rate)
            self.images[-1]["drawn"] = f"{DRAWN}/{path.name}"
        self._video.add(drawn, found.origin.seconds)

    def _unused_path(self, source: Path, suffix: str) -> Path:
        stem = source.stem.encode(errors="replace")[:LONGEST_STEM].decode(errors="ignore")
        name = stem + suffix
        while name.lower() in self._drawn_names:
            name = f"{(stem := f'{stem}-{len(self.images)}')}{suffix}"
        self._drawn_names.add(name.lower())
        self._drawn.record(name)
        return self.folder / DRAWN / name

    def _close_video(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None

    def __exit__(self, *_: Any) -> None:
        with contextlib.ExitStack() as stack:  # each is tried, even if the disk is full
            stack.callback(self._output.forget_missing)
            stack.callback(self._write_dataset)
            stack.callback(self._close_video)

    def _write_dataset(self) -> None:
        header = {
            "info": {"description": DESCRIPTION, "skipped": self.skipped},
            "images": self.images,
            "categories": [{"id": n, "name": name} for n, name in enumerate(self.classes, start=1)],
        }
        with (
            replacing(self.folder / DATASET) as scratch,
            scratch.open("wb") as whole,
            (self.folder / RESULTS).open("rb") as rows,
        ):
            whole.write(json.dumps(header).removesuffix("}").encode() + b', "annotations": ')
            shutil.copyfileobj(rows, whole)
            whole.write(b"}\n")
        self._output.seal(DATASET)


class _VideoWriter:
    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction) -> None:
        import av

        self._closing = contextlib.ExitStack()
        scratch = self._closing.enter_context(replacing(path))
        self._file = self._closing.enter_context(av.open(str(scratch.absolute()), "w", "mp4"))
        self._stream: Any = self._file.add_stream("h264", rate, {"preset": "veryfast"})
        self._stream.width, self._stream.height = (side + side % 2 for side in size)  # H.264's rule
        self._stream.codec_context.time_base = Fraction(1, VIDEO_TICKS)
        self._last_tick = -1
        self._is_broken = False

    def add(self, picture: Image.Image, seconds: float) -> None:
        import av

        frame = av.VideoFrame.from_image(picture)
        frame.pts = self._last_tick = max(round(seconds * VIDEO_TICKS), self._last_tick + 1)
        frame.time_base = Fraction(1, VIDEO_TICKS)
        try:
            self._file.mux(self._stream.encode(frame))
        except OSError:
            self._is_broken = True
            with self._closing:  # which drops the file, and names it
                raise

    def close(self) -> None:
        if self._is_broken:
            return
        with self._closing:
            self._file.mux(self._stream.encode(None))
