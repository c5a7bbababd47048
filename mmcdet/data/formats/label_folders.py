"""Boxes kept in a file per picture: which file is whose, and which split it is in."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmcdet.data.files.images import IMAGE_SUFFIXES
from mmcdet.data.files.listing import names_below, some_of, stamp, stem_of, suffix_of
from mmcdet.data.files.picture_names import Stems, folded
from mmcdet.data.formats import drawn_shapes
from mmcdet.data.formats.yolo_rows import read_yolo
from mmcdet.data.formats.yolo_yaml import NAME_LISTS, Description, describe_labels, label_files
from mmcdet.data.records import Category, Record
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_text, text_lines

ALL = "all"  # the split that has every picture
YOLO, VOC, LABELME = ".txt", ".xml", ".json"


@dataclass
class Labels:
    """Images, and the classes of VOC and LabelMe, are numbered as sorted."""

    kind: str  # the files' suffix
    images: Path
    files: list[tuple[str, Path | None]]  # each picture below `images`, with its label file
    description: Description | None = None  # YOLO's
    notes: list[str] = field(default_factory=list)

    def state(self) -> list[Any]:
        """Changes when the labels, the class names or the pictures do."""
        return [
            stamp(self.images, (picture for picture, _ in self.files)),
            stamp(Path(), (str(file) for _, file in self.files)),
            self.description and [self.description.names, self.description.task],
            self.notes,
        ]

    def read(self, notes: list[str]) -> tuple[list[Record], list[Category]]:
        notes += self.notes
        if self.description:
            names = self.description.names
            if not names or len(set(names.values())) < len(names):
                raise UserError(
                    f"{self.description.file} gives two classes one name, or has no `names`. Give "
                    "each class its own."
                )
            records = read_yolo(self.files, self.images, names, self.description.task)
            return records, [Category(id=number, name=name) for number, name in names.items()]
        records = []
        for number, (picture, file) in enumerate(self.files, start=1):
            assert file is not None
            records.append(record := Record(id=number, file=picture))
            if self.kind == VOC:
                drawn_shapes.add_voc(record, file)
            else:
                drawn_shapes.add_labelme(record, file, notes)
        return records, drawn_shapes.sorted_categories(records)


def yaml_splits(description: Description) -> list[str]:
    splits = description.splits
    if not splits:
        raise UserError(
            f"{description.file} lists no pictures under `train` or `val`. Add them, or give the "
            "folder of one split's label files."
        )
    # Small sets name their training pictures again, and Roboflow may list an absent test set.
    is_left_out = {
        "val": splits.get("val") == splits.get("train"),
        "test": not all(map(description.locate, splits.get("test", []))),
    }
    return [split for split in splits if not is_left_out.get(split)]


def labels_of_yaml(description: Description, images: Path, split: str) -> Labels:
    missing: list[str] = []
    splits = yaml_splits(description) if split == ALL else [split]
    pictures = sorted({p for own in splits for p in description.pictures(own, images, missing)})
    folder = images.absolute()
    names = [
        p.relative_to(folder).as_posix()
        if p.is_relative_to(folder)
        else Path(os.path.relpath(p, folder.resolve())).as_posix()
        for p in pictures
    ]
    notes = [f"listed pictures are missing, and left out: {some_of(missing)}."] * bool(missing)
    files = list(zip(names, label_files(pictures), strict=True))
    return Labels(YOLO, images, files, description, notes)


def voc_splits(labels: Path) -> dict[str, set[str]]:
    """The folded stems that ImageSets/Main lists, in or beside `labels`."""
    folders = [folder / "ImageSets" / "Main" for folder in (labels, labels.absolute().parent)]
    splits = {
        file.stem.lower(): {
            folded(stem_of(name) if suffix_of(name) in IMAGE_SUFFIXES else name)
            for name in filter(None, map(str.strip, text_lines(file)))
        }
        for folder in folders
        for file in sorted(folder.glob("[!.]*.txt"))
        if "_" not in file.stem  # cat_train.txt is for classification
    }
    splits = {name: stems for name, stems in splits.items() if stems}
    val = next((splits[n] for n in ("val", "valid", "validation", "test") if n in splits), set())
    train = splits.get("train") or splits.get("trainval", set()) - val
    derived = {"train": train, "val": set() if val == train else val}
    return {name: stems for name, stems in (splits | derived).items() if stems}


def label_names(labels: Path) -> tuple[Path, list[str]]:
    """The folder that holds the label files, and all in it that may be one."""
    if (labels / "Annotations").is_dir():  # VOC's root
        labels = labels / "Annotations"
    return labels, names_below(labels, {YOLO, VOC, LABELME})


def labels_of_folder(given: Path, images: Path, split: str, class_names: str) -> Labels:
    """A label file has its picture's name, below the same subfolders."""
    labels, names = label_names(given)
    pictures = names_below(images, IMAGE_SUFFIXES)
    stems = Stems(pictures)
    kind, notes = _kind_of(labels, names, stems), list[str]()
    names = [name for name in names if suffix_of(name) == kind and _may_be_label(name, stems)]
    if split != ALL:
        listed = voc_splits(given)[split]
        if unlabelled := sorted(listed - {folded(stem_of(name)) for name in names}):
            notes.append(f"the {split} list has names with no label file: {some_of(unlabelled)}.")
        names = [name for name in names if folded(stem_of(name)) in listed]
        pictures = [name for name in pictures if folded(stem_of(name)) in listed]
    files: dict[str, Path | None] = {}
    orphans = []
    for name in names:
        own = stems.matching(stem_of(name))
        if len(own) > 1:
            raise _no_single_picture(labels / name, stem_of(name), images, len(own))
        if not own:
            orphans.append(name)
        elif (other := files.setdefault(own[0], labels / name)) != labels / name:
            raise UserError(f"{other} and {labels / name} are both for {own[0]}. Remove one.")
    if orphans and not files:
        raise _no_single_picture(labels / orphans[0], stem_of(orphans[0]), images, 0)
    if orphans:
        notes.append(f"label files have no picture, and are left out: {some_of(orphans)}.")
    description = None
    # To YOLO, a picture with no file shows no object. VOC's folder holds other tasks' pictures too.
    if kind == YOLO:
        files = dict.fromkeys(pictures) | files
        description = (
            Description.read(Path(class_names))
            if class_names
            else describe_labels(labels, images, notes)
        )
    in_order = sorted(files.items(), key=lambda pair: stem_of(pair[0]))
    return Labels(kind, images, in_order, description, notes)


def _no_single_picture(file: Path, stem: str, images: Path, count: int) -> UserError:
    return UserError(
        f"{file} needs one picture named {stem} in {images}, but there are {count}. Give the "
        "folders of one split, laid out alike."
    )


def _may_be_label(name: str, pictures: Stems) -> bool:
    base = name.rpartition("/")[2]
    is_other = base in NAME_LISTS or base.upper().startswith("README")
    return not is_other or bool(pictures.matching(stem_of(name)))


def _is_prose(file: Path) -> bool:
    return any(word.isalpha() for word in read_text(file).split())


def _kind_of(labels: Path, names: list[str], pictures: Stems) -> str:
    """A tool may save each picture's labels in several formats. One format has to have them all."""
    kinds = {
        kind: [name for name in names if suffix_of(name) == kind and _may_be_label(name, pictures)]
        for kind in (VOC, LABELME, YOLO)
    }
    paired = {
        kind: [name for name in own if pictures.matching(stem_of(name))]
        for kind, own in kinds.items()
    }
    if not any(
        drawn_shapes.is_labelme(labels / n) for n in (paired[LABELME] or kinds[LABELME])[:1]
    ):
        kinds[LABELME] = paired[LABELME] = []
    if (paired[VOC] or paired[LABELME]) and any(_is_prose(labels / n) for n in paired[YOLO][:1]):
        kinds[YOLO] = paired[YOLO] = []  # the pictures' captions
    stems = {kind: {folded(stem_of(name)) for name in own} for kind, own in paired.items()}
    kind = max(kinds, key=lambda kind: (len(stems[kind]), bool(kinds[kind])))
    if not kinds[kind]:
        raise UserError(
            f"{labels} has no YOLO .txt, Pascal VOC .xml or LabelMe .json files. Check the path. "
            "For COCO, give the file itself."
        )
    for other, own in paired.items():
        if extra := [name for name in own if folded(stem_of(name)) not in stems[kind]]:
            raise UserError(
                f"{labels} mixes {kind} and {other} labels: {extra[0]} has no {kind} twin. Save "
                "them all in one format."
            )
    return kind
