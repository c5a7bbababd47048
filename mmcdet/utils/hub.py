"""Fetching a model's data files from the Hugging Face Hub. Nothing is downloaded unannounced."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

logger = logging.getLogger(__name__)

DEFAULT_WEIGHTS = "google/owlvit-base-patch32"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIXES = (".pth", ".pt", ".pkl", ".bin", ".ckpt", ".safetensors", ".onnx")


def is_pretrained(weights: str | Path) -> bool:
    """Whether it is a folder or a Hugging Face name. A mistyped path is neither."""
    path = Path(weights)
    is_name = bool(HUB_NAME.fullmatch(path.as_posix())) and path.suffix not in FILE_SUFFIXES
    return path.is_dir() or (is_name and ("owl" in path.name.lower() or not path.parent.exists()))


def _announce(source: str) -> None:
    # A warning, so that it also shows in a program that has not set up logging.
    logger.warning("Downloading %s", source)


def announce_timm_download(name: str, pretrained: bool) -> None:
    """What `timm.create_model` is about to fetch, if anything."""
    from timm.models import get_pretrained_cfg, parse_model_name

    source, repository = parse_model_name(name)
    if source == "hf-hub":  # even without weights, for its config
        if not _cached_file(repository, ["model.safetensors" if pretrained else "config.json"]):
            _announce(f"{repository} from the Hugging Face Hub")
    elif pretrained and not source and (known := get_pretrained_cfg(name)):
        file = known.hf_hub_filename or "model.safetensors"
        if known.hf_hub_id and not _cached_file(known.hf_hub_id, [file]):
            _announce(f"{known.hf_hub_id} from the Hugging Face Hub")
        elif not known.hf_hub_id and known.url:
            _announce(known.url)


def _cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that is on this machine already."""
    from huggingface_hub import try_to_load_from_cache

    paths = (try_to_load_from_cache(repository, name) for name in names)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def model_folder(model: str, needed: Sequence[Sequence[str]], optional: Sequence[str] = ()) -> Path:
    """`model` if it is a folder. Or else a Hub repository's, with one file of each `needed` group.

    No other file is fetched, so none of a repository's code ever reaches this machine.
    """
    from huggingface_hub.utils import validate_repo_id

    if Path(model).is_dir():
        return Path(model)
    validate_repo_id(model)
    files = [_cached_file(model, names) for names in needed]
    if not all(files):
        _announce(f"{model} from the Hugging Face Hub")
        for name in optional:  # first, so that a folder with the needed files is complete
            _download(model, [name])
        files = [_download(model, names) for names in needed]
    for file, names in zip(files, needed, strict=True):
        if file is None:
            raise FileNotFoundError(f"it has no {names[0]}")
        folder = file.parent
    return folder


def _download(repository: str, names: Sequence[str]) -> Path | None:
    """The first of these files that the repository has."""
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for name in names:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except RemoteEntryNotFoundError:
            continue
    return None
