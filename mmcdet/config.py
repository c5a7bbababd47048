"""Configs: defaults, YAML files, command-line overrides and per-stage views.

Settings are kept flat, as {"SOLVER.BASE_LR": 0.02}, until they are checked; then they become a
Detectron2 `CfgNode`. Only keys that the project honours exist, so a typo cannot pass silently.
"""

import ast
import copy
import difflib
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from mmcdet.utils.errors import UserError

Settings = dict[str, Any]

# By the ends of their keys. Any other number must not be negative.
COUNTS_FROM_ONE = (
    "LOG_PERIOD",
    "CHECKPOINT_PERIOD",
    "_PER_BATCH",
    "_MULTIPLE_TRAIN",
    "_MULTIPLE_TEST",
    "_PER_IMAGE",
)
SIGNED = ("SEED", ".BIAS")
MOST_DETECTIONS = 50_000  # a picture, that data or a checkpoint can raise the caps to


@dataclass(frozen=True)
class _Choice:
    options: list[str]


class _DefaultsLoader(yaml.SafeLoader):
    pass


_DefaultsLoader.add_constructor(
    "!choice", lambda loader, node: _Choice([item.value for item in node.value])
)


def shipped_configs() -> Path:
    # In a checkout configs/ is beside the package; a wheel has it inside.
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


@functools.cache
def _defaults() -> Settings:
    """Our keys, and those in the defaults.yaml of each package that plugs a method in."""
    of_methods = sorted(Path(__file__).parent.glob("methods/*/defaults.yaml"))
    files = [shipped_configs() / "defaults.yaml", *of_methods]
    texts = [file.read_text(encoding="utf-8") for file in files]
    for plugin in metadata.entry_points(group="mmcdet.methods"):
        defaults = resources.files(plugin.load()) / "defaults.yaml"
        if defaults.is_file():
            texts.append(defaults.read_text(encoding="utf-8"))
    settings: Settings = {}
    for text in texts:
        settings |= flatten(yaml.load(text, _DefaultsLoader))
    return settings


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            settings |= flatten(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def load_config(
    config_file: str | Path | None = None,
    overrides: Sequence[Any] = (),
    base: Settings | None = None,
) -> CfgNode:
    """Read a path or a shipped name over `base`, then apply `overrides`: KEY, VALUE, KEY, ...

    An override of KEY holds in every stage, whatever the file says under STAGE.
    """
    written = _read_file(str(config_file), Path()) if config_file else {}
    return _overridden((base or {}) | written, overrides)


def as_overrides(settings: Settings) -> list[Any]:
    return [item for pair in settings.items() for item in pair]


def known_settings(settings: Settings) -> Settings:
    """Less the keys of plug-ins that were installed where the settings were saved, but not here."""
    return {key: value for key, value in settings.items() if key in _defaults()}


def takes_text(key: str) -> bool:
    return isinstance(_defaults()[key], str | _Choice)


def chosen_settings(overrides: Sequence[Any]) -> Settings:
    """Those that `overrides` give, parsed."""
    if len(overrides) % 2:
        raise UserError(f"Overrides come as KEY VALUE pairs, but got: {list(overrides)}")
    return _checked(dict(zip(overrides[::2], overrides[1::2], strict=True)), "the command line")


def room_for(cfg: CfgNode, detections: int) -> Settings:
    """The caps to raise, with those on proposals, for a model to give so many boxes a picture."""
    if detections <= 0:
        return {}
    wanted = {"TEST.DETECTIONS_PER_IMAGE": detections}
    settings = flatten(cfg)
    for key in settings:
        if key.startswith("MODEL.") and "TOPK" in key and key.endswith("_TEST"):
            wanted[key] = detections if "POST_NMS" in key else 4 * detections
    return {key: value for key, value in wanted.items() if value > settings[key]}


def with_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> CfgNode:
    return _overridden(flatten(cfg), overrides)


def _overridden(settings: Settings, overrides: Sequence[Any]) -> CfgNode:
    given = chosen_settings(overrides)
    if "SOLVER.MAX_ITER" in given:  # or a config's EPOCHS would win over it
        given.setdefault("SOLVER.EPOCHS", 0)
    settings = {key: given.get(_plain_key(key), value) for key, value in settings.items()}
    return config_from_settings(settings | given)


def config_from_settings(settings: Settings, origin: str = "the config") -> CfgNode:
    defaults = {
        key: value.options[0] if isinstance(value, _Choice) else value
        for key, value in _defaults().items()
    }
    tree: dict[str, Any] = {"STAGE": {}, "CAPTION_LOSSES": {}}
    for key, value in (defaults | _checked(settings, origin)).items():
        *parents, leaf = key.split(".")
        node = functools.reduce(lambda node, name: node.setdefault(name, {}), parents, tree)
        node[leaf] = copy.deepcopy(value)
    cfg = CfgNode(tree)
    if not cfg.STAGES or len(set(cfg.STAGES)) < len(cfg.STAGES):
        raise UserError(f"STAGES must list one or more different names, not {cfg.STAGES}.")
    for stage in cfg.STAGES:
        if not str(stage).isidentifier():  # it names a folder
            raise UserError(f"STAGES: {stage!r} must be letters, digits and underscores.")
    # A stage needs no section, and a section may go unused. Both at once is a misspelt name.
    undefined, unused = set(cfg.STAGES) - set(cfg.STAGE), set(cfg.STAGE) - set(cfg.STAGES)
    if undefined and unused:
        raise UserError(f"STAGES lists {min(undefined)}, but STAGE has {', '.join(cfg.STAGE)}.")
    return cfg


def stage_config(cfg: CfgNode, stage: str) -> CfgNode:
    """The config as it holds during one stage."""
    shared = {key: value for key, value in flatten(cfg).items() if not key.startswith("STAGE.")}
    return config_from_settings(shared | flatten(cfg.STAGE.get(stage, {})) | {"STAGES": [stage]})


def describe_changes(old: CfgNode, new: CfgNode) -> list[str]:
    before, after = flatten(old), flatten(new)
    return [
        f"{key}: {before.get(key)} -> {after.get(key)}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ]


def _plain_key(key: str) -> str:
    """STAGE.boxes.SOLVER.MAX_ITER -> SOLVER.MAX_ITER"""
    return key.split(".", 2)[-1] if key.startswith("STAGE.") else key


def _read_file(name: str, folder: Path, including: tuple[Path, ...] = ()) -> Settings:
    path = next((p for p in (folder / name, shipped_configs() / name) if p.is_file()), None)
    if path is None:
        shipped = sorted(shipped_configs().glob("*/*.yaml"))
        names = ", ".join(f"{p.parent.name}/{p.name}" for p in shipped if p.parent.name != "base")
        raise UserError(f"{name}: no such config. Give a path, or one of: {names}")
    if path.resolve() in including:
        raise UserError(f"{path} is its own _BASE_. Break the cycle.")
    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not plain YAML: {error}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold a mapping of config keys.")
    base = tree.pop("_BASE_", None)
    inherited = _read_file(base, path.parent, (*including, path.resolve())) if base else {}
    return inherited | _checked(flatten(tree), str(path))


def _checked(settings: Settings, origin: str) -> Settings:
    return {key: _checked_value(key, value, origin) for key, value in settings.items()}


def _checked_value(key: str, value: Any, origin: str) -> Any:
    is_weight = _plain_key(key).rpartition(".")[0] == "CAPTION_LOSSES"
    default = 0.0 if is_weight else _defaults().get(_plain_key(key))
    if default is None:
        if advice := _instead_of(_plain_key(key)):
            raise UserError(
                f"{key} in {origin} is Detectron2's, and is not honoured here. {advice}"
            )
        close = difflib.get_close_matches(_plain_key(key).upper(), _defaults(), n=1)
        hint = f"Did you mean {close[0]}?" if close else "See docs/configs.md."
        raise UserError(f"Unknown config key {key} in {origin}. {hint}")
    if isinstance(default, _Choice):
        if value not in default.options:
            options = ", ".join(default.options)
            raise UserError(f"{key} in {origin} is {value!r}. Use one of: {options}.")
        return value
    if isinstance(value, str) and not isinstance(default, str):
        value = _parse_literal(value)
    if isinstance(default, list):
        return _as_lists(value if isinstance(value, list | tuple) else [value])
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if type(value) is not type(default):
        raise UserError(f"{key} in {origin} is {value!r}, but takes a value like {default!r}.")
    least = 1 if key.endswith(COUNTS_FROM_ONE) else 0
    if type(value) in (int, float) and not value >= least and not key.endswith(SIGNED):
        raise UserError(f"{key} in {origin} is {value}, but must be at least {least}.")
    return value


def _instead_of(key: str) -> str | None:
    """For a key of Detectron2's."""
    if key not in flatten(get_cfg()):
        return None
    advice = yaml.safe_load((shipped_configs() / "detectron2_keys.yaml").read_bytes())
    return next(text for pattern, text in advice.items() if fnmatch.fnmatchcase(key, pattern))


def _parse_literal(text: str) -> Any:
    """Detectron2's users write Python, as in ("a",) or 1e-4; others write YAML, as in [a]."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            return text


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value
