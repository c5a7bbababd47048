"""Where a data set's files are: built-in names, and mappings written in a config."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from mmcdet.data.builtin import hard_scenes, odinw, ovcoco, scenes
from mmcdet.data.formats.registered import registered_records
from mmcdet.utils.errors import UserError

PROTOCOLS = ("coco", "lvis", "lvis_fixed", "openimages")
FILE_FIELDS = ("boxes", "captions", "labels", "class_names", "hierarchy", "images")

# The names in Objects365 v2's files that are misspelt, by id.
OBJECTS365_NAMES = {
    "38": "Monitor/TV", "53": "Basket", "91": "Balloon", "99": "Dining Table", "123": "Teapot",
    "190": "Billiards", "203": "Extension Cord", "229": "Hot air balloon", "290": "Hami melon",
    "292": "Mushroom", "300": "Tape Measure/ Ruler", "308": "Camel", "314": "Meatball",
    "322": "Butterfly", "351": "Noodles", "355": "Table Tennis paddle",
}  # fmt: skip
OBJECTS365_SUBSET = 660_000


@dataclass(frozen=True)
class DataSpec:
    """datasets/README.md describes the formats."""

    name: str
    images: str
    boxes: str = ""  # COCO or LVIS instances, YOLO or VOC labels, GoldG, or Open Images' CSV
    captions: str = ""  # COCO captions, a table, or shards
    classes: Sequence[str] = ()  # if given: only these, and only images that have one of them
    novel: Sequence[str] = ()  # their boxes are removed in training, and scored apart in testing
    rare_is_novel: bool = False  # LVIS's rare classes count as `novel`
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)  # names by category id
    subset: int = 0  # if not 0: train on so many images, balanced over the classes
    held_out: int = 0  # if not 0: so many images are for testing, and only the rest for training
    protocol: str = ""  # one of PROTOCOLS; by default that of the files' format
    labels: str = ""  # Open Images: the image-level labels
    class_names: str = ""  # Open Images: the class descriptions. YOLO: the file with the names
    hierarchy: str = ""  # Open Images
    split: str = ""  # of a data.yaml or VOC's ImageSets, or "all"; by default train, or val to test
    exact_names: bool = False  # a JSON file's pictures are not looked for, which saves listing them
    registered: str = ""  # a name in Detectron2's catalog, which then stands for the files


def datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS") or "datasets").expanduser()


def builtin_specs() -> dict[str, DataSpec]:
    root = datasets_root()
    specs = [*_coco_specs(root / "coco"), *_lvis_specs(root), *_pretraining_specs(root)]
    specs.append(_openimages_spec(root / "oid"))
    for name, folder in odinw.FOLDERS.items():
        for split in odinw.SPLITS:
            files = odinw.split_files(name, root / "odinw" / folder, split)
            specs.append(DataSpec(f"odinw_{name}_{split}", str(files[0]), str(files[1])))
    return {spec.name: dataclasses.replace(spec, exact_names=True) for spec in specs}


def _coco_specs(coco: Path) -> Iterator[DataSpec]:
    for split in ("train", "val"):
        images = str(coco / f"{split}2017")
        boxes, captions = (
            str(coco / "annotations" / f"{kind}_{split}2017.json")
            for kind in ("instances", "captions")
        )
        yield DataSpec(f"coco_2017_{split}", images, boxes)
        yield DataSpec(
            f"ovcoco_{split}", images, boxes, "", ovcoco.BASE + ovcoco.NOVEL, ovcoco.NOVEL
        )
        # Held-out captions come with boxes, to check where the teacher looks.
        yield DataSpec(f"coco_captions_2017_{split}", images, boxes * (split == "val"), captions)


def _lvis_specs(root: Path) -> Iterator[DataSpec]:
    for split in ("train", "val", "minival"):
        name = f"lvis_v1_{split}"
        plain = DataSpec(name, str(root / "coco"), str(root / "lvis" / f"{name}.json"))
        yield plain
        yield dataclasses.replace(plain, name=f"ovlvis_{split}", rare_is_novel=True)
        if split != "train":
            yield dataclasses.replace(plain, name=f"{name}_fixed", protocol="lvis_fixed")


def _pretraining_specs(root: Path) -> Iterator[DataSpec]:
    for split in ("train", "val"):
        boxes = root / "objects365" / "annotations" / f"zhiyuan_objv2_{split}.json"
        images = root / "objects365" / split
        plain = DataSpec(f"objects365_v2_{split}", str(images), str(boxes), rename=OBJECTS365_NAMES)
        yield plain
        if split == "train":
            yield dataclasses.replace(plain, name=f"{plain.name}_660k", subset=OBJECTS365_SUBSET)
    for name, images_path, file in (
        ("goldg_flickr", "flickr30k/flickr30k_images", "final_flickr_separateGT_train.json"),
        ("goldg_gqa", "gqa/images", "final_mixed_train_no_coco.json"),
    ):
        yield DataSpec(name, str(root / images_path), str(root / "mdetr_annotations" / file))
    for name, tsv in (("cc3m", "Train_GCC-training.tsv"), ("cc12m", "cc12m.tsv")):
        folder = root / name
        if (folder / "training").is_dir():
            yield DataSpec(name, str(folder / "training"), captions=str(folder / tsv))
        else:
            yield DataSpec(name, str(folder), captions=str(folder))


def _openimages_spec(root: Path) -> DataSpec:
    prefix = str(root / "annotations" / "challenge-2019-")
    return DataSpec(
        "openimages_val",
        str(root / "images" / "validation"),
        prefix + "validation-detection-bbox.csv",
        labels=prefix + "validation-detection-human-imagelabels.csv",
        class_names=prefix + "classes-description-500.csv",
        hierarchy=prefix + "label500-hierarchy.json",
    )


def demo_specs(folder: Path, prefix: str = "demo") -> dict[str, DataSpec]:
    """For a folder that `scenes.write_scenes` wrote."""

    def spec(name: str, split: str, *kinds: str, novel: Sequence[str] = ()) -> DataSpec:
        files = {kind: str(folder / "annotations" / f"{kind}_{split}.json") for kind in kinds}
        boxes, captions = files.get("instances", ""), files.get("captions", "")
        return DataSpec(f"{prefix}_{name}", str(folder / split), boxes, captions, novel=novel)

    specs = [
        spec("boxes", "boxes", "instances"),
        dataclasses.replace(
            spec("grounding", "grounding"), boxes=str(folder / "annotations/grounding.json")
        ),
        spec("captions", "captions", "captions"),
        spec("val", "val", "instances", novel=scenes.NOVEL),
        spec("val_captions", "val", "instances", "captions"),
    ]
    return {spec.name: spec for spec in specs}


DEMO_NAMES = (*demo_specs(Path()), *demo_specs(Path(), "hard"))


def _registered_spec(name: str) -> DataSpec:
    only_captions = registered_records(name).header["kinds"] == ["captions"]
    return DataSpec(name, "", name * (not only_captions), name * only_captions, registered=name)


def resolve_spec(entry: str | Mapping[str, Any]) -> DataSpec:
    """A built-in name, or `DataSpec`'s fields; `like: NAME` fills the rest from a built-in one."""
    if not isinstance(entry, Mapping):
        builtin = builtin_specs()
        # Detectron2 itself registers COCO and LVIS under our names, and with less than we read.
        if entry in DatasetCatalog and not (
            entry in builtin and entry.startswith(("coco", "lvis"))
        ):
            return _registered_spec(entry)
        if entry in DEMO_NAMES and entry.startswith("hard"):
            return demo_specs(scenes.cached_scenes("hard", hard_scenes.compose), "hard")[entry]
        if entry in DEMO_NAMES:
            return demo_specs(scenes.cached_scenes())[entry]
        if entry not in builtin:
            listed = [name for name in builtin if not name.startswith("odinw_")]
            names = ", ".join([*listed, "odinw_<set>_<split>", *DEMO_NAMES])
            raise UserError(
                f"Unknown data set {entry!r}. Register it in Detectron2's DatasetCatalog, or use "
                f"one of: {names}."
            )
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
    if fields.get("protocol") not in (None, "", *PROTOCOLS):
        raise UserError(
            f"In the data set {entry}, `protocol` must be one of {', '.join(PROTOCOLS)}."
        )
    fields["rename"] = {str(key): name for key, name in fields.get("rename", {}).items()}
    for key in fields.keys() & set(FILE_FIELDS):
        fields[key] = str(Path(fields[key]).expanduser()) if fields[key] else ""
    name = Path(fields.get("captions") or fields.get("boxes") or fields["images"]).stem
    fields.setdefault("name", name)
    return DataSpec(**fields)


def check_present(specs: Iterable[DataSpec], others: Iterable[str] = ()) -> None:
    """List every missing input at once."""
    on_disk = [spec for spec in specs if not spec.registered]
    paths = [*(getattr(spec, field) for spec in on_disk for field in FILE_FIELDS), *others]
    if missing := [path for path in dict.fromkeys(paths) if path and not Path(path).exists()]:
        raise UserError(
            "These inputs are missing:\n  "
            + "\n  ".join(missing)
            + f"\nBuilt-in data sets are read from $DETECTRON2_DATASETS (now {datasets_root()}); "
            "datasets/README.md gives the layouts."
        )
