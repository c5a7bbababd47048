"""`mmcdet predict`'s folder, written as the detections come. docs/predicting.md describes it."""

import contextlib
import json
import shutil
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from mmcdet.evaluation.detections import encode_masks
from mmcdet.files import replacing
from mmcdet.inference.detector import Prediction

RESULTS, DATASET, DRAWN = "predictions.json", "annotations.json", "drawn"
VIDEO_TICKS = 90_000  # a second
LONGEST_STEM = 200  # bytes; file systems allow a name 255
LONGEST_JPEG_SIDE = 65_500


class PredictionWriter(contextlib.AbstractContextManager["PredictionWriter"]):
    """Whatever ends the job, the files are closed whole, with all that was found until then."""

    def __init__(self, folder: Path, classes: Sequence[str], draw: bool) -> None:
        self.folder = folder
        self.classes = classes
        self.draw = draw
        self.images: list[dict[str, Any]] = []
        self.skipped: list[str] = []
        self.num_detections = 0
        self._drawn_names: set[str] = set()
        self._video: _VideoWriter | None = None
        (folder / DRAWN if draw else folder).mkdir(parents=True, exist_ok=True)
        self._rows = (folder / RESULTS).open("w", encoding="utf-8")
        self._rows.write("[")

    def add(self, picture: Image.Image, found: Prediction) -> None:
        assert found.path is not None
        where: dict[str, Any] = {"file_name": str(found.path)}
        if found.frame is not None:
            where |= {"frame": found.frame, "seconds": found.origin.seconds}
        image_id = len(self.images) + 1
        self.images.append(
            {"id": image_id, **where, "height": picture.height, "width": picture.width}
        )
        masks = encode_masks(found.masks) if found.masks is not None and len(found) else None
        for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            row = {
                "id": self.num_detections + 1,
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
            self._rows.write(("," if self.num_detections else "") + "\n" + json.dumps(row))
            self.num_detections += 1
        self._rows.flush()
        if self.draw:
            self._add_drawing(found.draw(picture), found, found.path)

    def _add_drawing(self, drawn: Image.Image, found: Prediction, source: Path) -> None:
        if not found.frame:
            self._close_video()
        if found.frame is None:
            suffix = ".jpg" if max(drawn.size) <= LONGEST_JPEG_SIDE else ".png"
            drawn.save(self._unused_path(source, suffix), quality=90)
            return
        if self._video is None:
            path = self._unused_path(source, ".mp4")
            self._video = _VideoWriter(path, drawn.size, found.origin.frame_rate)
        self._video.add(drawn, found.origin.seconds)

    def _unused_path(self, source: Path, suffix: str) -> Path:
        stem = source.stem.encode(errors="replace")[:LONGEST_STEM].decode(errors="ignore")
        name = stem + suffix
        while name.lower() in self._drawn_names:
            name = f"{(stem := f'{stem}-{len(self.images)}')}{suffix}"
        self._drawn_names.add(name.lower())
        self.images[-1]["drawn"] = f"{DRAWN}/{name}"
        return self.folder / DRAWN / name

    def _close_video(self) -> None:
        if self._video is not None:
            self._video.close()
            self._video = None

    def __exit__(self, *_: Any) -> None:
        with self._rows:
            self._rows.write("\n]\n")
        self._close_video()
        header = {
            "info": {"description": "Model-labelled by mmcdet", "skipped": self.skipped},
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


class _VideoWriter:
    def __init__(self, path: Path, size: tuple[int, int], rate: Fraction) -> None:
        import av

        self._file = av.open(str(path.absolute()), "w")
        self._stream: Any = self._file.add_stream("h264", rate, {"preset": "veryfast"})
        self._stream.width, self._stream.height = (side + side % 2 for side in size)  # H.264's rule
        self._stream.codec_context.time_base = Fraction(1, VIDEO_TICKS)
        self._last_tick = -1

    def add(self, picture: Image.Image, seconds: float) -> None:
        import av

        frame = av.VideoFrame.from_image(picture)
        frame.pts = self._last_tick = max(round(seconds * VIDEO_TICKS), self._last_tick + 1)
        frame.time_base = Fraction(1, VIDEO_TICKS)
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._file:
            self._file.mux(self._stream.encode(None))
