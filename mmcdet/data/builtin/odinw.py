"""Where ODinW-13's data sets lie, in GLIP's layout."""

from pathlib import Path

FOLDERS = {
    "AerialMaritimeDrone": "AerialMaritimeDrone/large",
    "Aquarium": "Aquarium/Aquarium Combined.v2-raw-1024.coco",
    "CottontailRabbits": "CottontailRabbits",
    "EgoHands": "EgoHands/generic",
    "NorthAmericaMushrooms": "NorthAmericaMushrooms/North American Mushrooms.v1-416x416.coco",
    "Packages": "Packages/Raw",
    "PascalVOC": "PascalVOC",
    "pistols": "pistols/export",
    "pothole": "pothole",
    "Raccoon": "Raccoon/Raccoon.v2-raw.coco",
    "ShellfishOpenImages": "ShellfishOpenImages/raw",
    "thermalDogsAndPeople": "thermalDogsAndPeople",
    "VehiclesOpenImages": "VehiclesOpenImages/416x416",
}
GLIP_FILE, ROBOFLOW_FILE = "annotations_without_background.json", "_annotations.coco.json"
SPLITS = ("train", "val", "test")


def split_files(name: str, folder: Path, split: str) -> tuple[Path, Path]:
    """The images and the annotations of one of `SPLITS`. Any Roboflow COCO export also fits."""
    if name == "pistols":
        return folder, folder / f"{split}_{GLIP_FILE}"
    subfolder = "valid" if split == "val" or (name, split) == ("PascalVOC", "test") else split
    if split == "val" and name in ("EgoHands", "VehiclesOpenImages"):
        subfolder = "mini_val"
    images = folder / subfolder
    only_roboflows = (images / ROBOFLOW_FILE).exists() and not (images / GLIP_FILE).exists()
    return images, images / (ROBOFLOW_FILE if only_roboflows else GLIP_FILE)
