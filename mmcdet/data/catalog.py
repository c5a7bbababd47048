"""Where a data set's files are: built-in names, and mappings written in a config."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcdet.data import ovcoco, scenes
from mmcdet.errors import UserError


@dataclass(frozen=True)
class DataSpec:
    name: str
    images: str
    boxes: str = ""  # COCO instances
    captions: str = ""  # COCO captions
    classes: Sequence[str] = ()  # if given: only these, and only images that have one of them
    novel: Sequence[str] = ()  # their boxes are removed in training, and scored apart in testing


def datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS") or "datasets").expanduser()


def builtin_specs() -> dict[str, DataSpec]:
    coco = datasets_root() / "coco"
    specs = []
    for split in ("train", "val"):
        plain = DataSpec(
            name=f"coco_2017_{split}",
            images=str(coco / f"{split}2017"),
            boxes=str(coco / "annotations" / f"instances_{split}2017.json"),
        )
        specs += [
            plain,
            dataclasses.replace(
                plain,
                name=f"ovcoco_{split}",
                classes=ovcoco.BASE + ovcoco.NOVEL,
                novel=ovcoco.NOVEL,
            ),
            dataclasses.replace(
                plain,
                name=f"coco_captions_2017_{split}",
                captions=str(coco / "annotations" / f"captions_{split}2017.json"),
                boxes=plain.boxes
                if split == "val"
                else "",  # only to check the teacher's attention
            ),
        ]
    return {spec.name: spec for spec in specs}


def demo_specs(folder: Path) -> dict[str, DataSpec]:
    """For a folder that `scenes.write_scenes` wrote."""

    def spec(name: str, split: str, *kinds: str, novel: Sequence[str] = ()) -> DataSpec:
        files = {kind: str(folder / "annotations" / f"{kind}_{split}.json") for kind in kinds}
        boxes, captions = files.get("instances", ""), files.get("captions", "")
        return DataSpec(name, str(folder / split), boxes, captions, novel=novel)

    specs = [
        spec("demo_boxes", "boxes", "instances"),
        spec("demo_captions", "captions", "captions"),
        spec("demo_val", "val", "instances", novel=scenes.NOVEL),
        spec("demo_val_captions", "val", "instances", "captions"),
    ]
    return {spec.name: spec for spec in specs}


DEMO_NAMES = tuple(demo_specs(Path()))


def resolve_spec(entry: str | Mapping[str, Any]) -> DataSpec:
    """A built-in name, or `DataSpec`'s fields; `like: NAME` fills the rest from a built-in one."""
    if not isinstance(entry, Mapping):
        builtin = builtin_specs()
        if entry in DEMO_NAMES:
            return demo_specs(scenes.cached_scenes())[entry]
        if entry not in builtin:
            names = ", ".join([*builtin, *DEMO_NAMES])
            raise UserError(f"Unknown data set {entry!r}. Built in: {names}.")
        return builtin[entry]
    fields = dict(entry)
    if "like" in fields:
        fields = dataclasses.asdict(resolve_spec(fields.pop("like"))) | fields
    known = [field.name for field in dataclasses.fields(DataSpec)]
    if not fields.keys() <= set(known) or "images" not in fields:
        raise UserError(f"The data set {entry} needs `images`, and may have: {', '.join(known)}.")
    for key in ("classes", "novel"):
        if isinstance(fields.get(key), str):
            raise UserError(f"In the data set {entry}, write `{key}` as a list: [{fields[key]}].")
    for key in fields.keys() & {"images", "boxes", "captions"}:
        fields[key] = str(Path(fields[key]).expanduser()) if fields[key] else ""
    name = Path(fields.get("captions") or fields.get("boxes") or fields["images"]).stem
    return DataSpec(**{"name": name} | fields)


def check_present(specs: Iterable[DataSpec]) -> None:
    """List every missing input at once."""
    paths = [path for spec in specs for path in (spec.boxes, spec.captions, spec.images) if path]
    if missing := [path for path in dict.fromkeys(paths) if not Path(path).exists()]:
        raise UserError(
            "These inputs are missing:\n  "
            + "\n  ".join(missing)
            + f"\nBuilt-in data sets are read from $DETECTRON2_DATASETS (now {datasets_root()}); "
            "datasets/README.md gives the layouts."
        )
