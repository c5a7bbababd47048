"""Every shipped config and every row of every table, shrunk, takes a step."""

import json
import math
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DINOV2, TINY_FINER_LEVEL, TINY_FPN, TINY_MODELS
from detectron2.config import CfgNode
from torch.testing import assert_close

from mmcdet.cli import main
from mmcdet.config import (
    as_overrides,
    flatten,
    load_config,
    shipped_configs,
    stage_config,
    with_overrides,
)
from mmcdet.data.sources import load_training_data
from mmcdet.engine.feed import announce
from mmcdet.engine.trainer import Trainer
from mmcdet.evaluation.bootstrap import Figure, resampled_ap50
from mmcdet.evaluation.detections import read_predictions
from mmcdet.evaluation.scoring import score_detections
from mmcdet.utils.errors import UserError
from mmcdet.workflows.own_data import FROZEN_CLIP_RECIPE, STUDENT_RECIPE
from mmcdet.workflows.reproduce.jobs import plan_cell
from mmcdet.workflows.reproduce.tables import SCALES, read_table, table_files

SHIPPED = sorted(
    f"{path.parent.name}/{path.name}"
    for path in shipped_configs().glob("*/*.yaml")
    if path.parent.name != "base" and path.name != "owl.yaml"  # see test_owl_tuning.py
)
# Only sizes: what a config or a row chooses must stay as it is.
SIZES = (
    "RESNETS",
    "FC_DIM",
    "CONV_DIM",
    "OUT_CHANNELS",
    "TOPK",
    "PER_IMAGE",
    "WIDTH",
    "FEEDFORWARD",
    "SIDE",
)
SHRUNK = {
    key: value
    for model in TINY_MODELS.values()
    for key, value in model.items()
    if any(s in key for s in SIZES)
}
SMALL_SWIN = ["embed_dim", 8, "depths", [1, 1, 1, 1], "num_heads", [1, 1, 1, 1]]


@pytest.fixture(scope="module")
def take_a_step(tiny_settings, tiny_clip):
    tried = set()

    def step(cfg):
        settings = tiny_settings | SHRUNK | {"MODEL.BACKBONE.CACHE_GB": 0, "MMCDET.NUM_REGIONS": 6}
        if cfg.TEXT.ENCODER == "clip":
            settings |= {"TEXT.ENCODER": "clip", "TEXT.MODEL": tiny_clip}
        if cfg.DATASETS.UNLABELLED:
            settings["DATASETS.UNLABELLED"] = settings["DATASETS.CAPTIONS"]
        if "swin" in cfg.MODEL.TIMM.NAME:
            settings["MODEL.TIMM.OPTIONS"] = cfg.MODEL.TIMM.OPTIONS + SMALL_SWIN
        elif "dinov2" in cfg.MODEL.TIMM.NAME:
            settings |= TINY_MODELS[DINOV2] | (
                TINY_FINER_LEVEL if cfg.MODEL.FUSION.FINER_LEVEL else {}
            )
        elif "clip" in cfg.MODEL.TIMM.NAME:
            settings |= TINY_MODELS["quick/coco_mini_clip.yaml"]
        else:
            settings["MODEL.TIMM.OPTIONS"] = ["channels", [16, 16, 16, 16]]
        if cfg.MODEL.BACKBONE.NAME == "build_resnet_fpn_backbone":  # it takes no toy depth
            settings |= TINY_FPN
        cfg = with_overrides(
            cfg, as_overrides(settings | {"OUTPUT_DIR": "", "SOLVER.MIXING": "together"})
        )
        if cfg.dump() not in tried:
            tried.add(cfg.dump())
            trainer = Trainer(cfg, load_training_data(cfg))
            scalars = trainer.take_step(announce(trainer.steps[0])).read()
            assert all(map(math.isfinite, scalars.values()))
            assert scalars["gradient_norm"] > 0

    return step


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_takes_a_step_in_each_stage(name, take_a_step):
    needs_a_model = name.startswith("finetune") and name not in (FROZEN_CLIP_RECIPE, STUDENT_RECIPE)
    base = flatten(load_config("quick/coco_mini_aligndet.yaml")) if needs_a_model else {}
    cfg = load_config(name, base={key: base[key] for key in base if not key.startswith("SOLVER")})
    for stage in cfg.STAGES:
        take_a_step(stage_config(cfg, stage))


@pytest.mark.parametrize("name", table_files())
def test_every_row_of_a_table_takes_a_step(name, take_a_step):
    table = read_table(name)
    for row in table.rows:
        assert len(row.paper) in (0, len(table.columns))
        assert row.against in ["", *(other.name for other in table.rows)]
    for scale in SCALES:
        cells = {
            (row.name, column.name): plan_cell(table, row, column, scale, Path("runs"), [])
            for row in table.rows
            for column in table.columns
            if not row.quoted
        }
        assert scale != "full" or all(cells.values())
        jobs = {job.folder: job for cell in cells.values() if cell for job in cell.jobs}
        for job in jobs.values() if scale == "full" else ():
            if job.cfg:
                take_a_step(job.cfg)
        # Two rows that differ in nothing would be a setting with no effect.
        first = [cells[row.name, table.columns[0].name] for row in table.rows if not row.quoted]
        folders = [cell.jobs[-1].folder for cell in first if cell]
        assert scale != "full" or len(set(folders)) == len(folders)


def test_no_config_key_is_ignored(
    take_a_step, tiny_config_file, default_owl, scene_specs, tmp_path, monkeypatch
):
    read, get, items = set(), dict.__getitem__, dict.items

    def spying_get(node, key):
        read.add((frozenset(node), key))
        return get(node, key)

    def spying_items(node):
        if sys._getframe(1).f_code.co_filename.endswith("mmc/method.py"):
            read.update((frozenset(node), key) for key in node)
        return items(node)

    monkeypatch.setattr(CfgNode, "__getitem__", spying_get, raising=False)
    monkeypatch.setattr(CfgNode, "items", spying_items, raising=False)
    for name in SHIPPED:
        if not name.startswith("finetune"):
            cfg = load_config(name, ["SEED", 1])
            take_a_step(stage_config(cfg, cfg.STAGES[-1]))
    main(["train", "--config-file", tiny_config_file(), "--output", str(tmp_path / "run")])
    onward = tiny_config_file(
        MODEL__WEIGHTS=str(tmp_path / "run/model_final.pth"),
        STAGES=["boxes"],
        DATASETS__UNLABELLED=[{"images": scene_specs["demo_captions"].images}],
        LABELLING__THRESHOLD=1e-30,
    )
    main(["train", "--config-file", onward, "--output", str(tmp_path / "onward")])
    boxes, captions = scene_specs["demo_boxes"], scene_specs["demo_captions"]
    own = ["--boxes", boxes.boxes, "--images", boxes.images, "SOLVER.MAX_ITER", "1"]
    main(["train", *own, "--captions", captions.captions, "--caption-images", captions.images])
    lvis = {
        "images": [
            {"id": 1, "file_name": "", "neg_category_ids": [], "not_exhaustive_category_ids": []}
        ]
    }
    lvis |= {"annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}]}
    (tmp_path / "lvis.json").write_text(json.dumps(lvis | {"categories": [{"id": 1, "name": "a"}]}))
    (tmp_path / "rows.json").write_text("[]")
    files = ["--predictions", str(tmp_path / "rows.json"), "--boxes", str(tmp_path / "lvis.json")]
    main(["eval", *files, "--protocol", "lvis_fixed", "--output", str(tmp_path)])
    monkeypatch.undo()

    def unread(node, prefix=""):
        for key, value in node.items():
            if isinstance(value, dict):
                yield from unread(value, f"{prefix}{key}.")
            elif (frozenset(node), key) not in read:
                yield prefix + key

    # Read only on a GPU, where test_cuda.py tries each value.
    assert list(unread(load_config())) == ["SOLVER.AMP.DTYPE"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASELR", "1"], "Did you mean SOLVER.BASE_LR"),
        (["SOLVER.MAX_ITER", "many"], "takes a value like"),
        (["TEXT.ENCODER", "gpt"], "Use one of: bert, clip"),
        (["SEED"], "KEY VALUE pairs"),
        (["STAGES", "[stag1]"], "STAGES lists stag1"),
        (["SOLVER.LOG_PERIOD", "0"], "must be at least 1"),
    ],
)
def test_a_mistaken_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("quick/demo.yaml", overrides)


def test_a_stage_whose_keys_are_all_overridden_is_not_taken_for_a_misspelling():
    overrides = ["STAGES", ["boxes"], "SOLVER.MAX_ITER", 3, "SOLVER.SOURCES", ["boxes"]]
    assert stage_config(load_config(DINOV2, overrides), "boxes").SOLVER.MAX_ITER == 3


def test_a_config_cannot_run_code(tmp_path):
    (tmp_path / "c.yaml").write_text(f"SEED: !!python/object/apply:open ['{tmp_path}/ran', w]")
    with pytest.raises(UserError, match="not plain YAML"):
        load_config(tmp_path / "c.yaml")
    assert not (tmp_path / "ran").exists()


def test_help_and_the_table_list_do_not_load_pytorch():
    code = "import sys, mmcdet.cli; mmcdet.cli.main(sys.argv[1:]); print('torch' in sys.modules)"
    lines = subprocess.run(
        [sys.executable, "-c", code, "reproduce", "--list"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
    assert lines.pop() == "False"
    mmcdet = [f"mmcdet/table{n}" for n in range(1, 11)] + ["mmcdet/figure6"]
    aligndet = [f"aligndet/table{n}" for n in ["1a", "1b", "1c", "1d", "1e", "2a", "2b", "3"]]
    assert [line.split()[0] for line in lines] == mmcdet + aligndet


def test_rows_and_tables_share_stages(capsys, tmp_path):
    def commands(table):
        main(["reproduce", table, "--only", "coco", "--dry-run", "--output", str(tmp_path)])
        return capsys.readouterr().out.splitlines()[1:]

    table6, table5 = commands("mmcdet/table6"), commands("mmcdet/table5")
    assert [shlex.split(line).count('["boxes"]') for line in table6] == [1] + [0] * 6
    assert len(set(table5) - set(table6)) == 1
    assert list(tmp_path.iterdir()) == []


def test_each_seed_gets_runs_of_its_own_and_widens_the_interval(capsys, tmp_path):
    main(["reproduce", "mmcdet/table1", "--dry-run", "--seeds", "3", "--output", str(tmp_path)])
    commands = capsys.readouterr().out.splitlines()[1:]
    assert [line.partition(" SEED ")[2][0] for line in commands] == list("000111222")
    noise = np.random.default_rng(0).normal(size=1000)
    seeds = [Figure(value, value + noise) for value in (40, 50, 60)]
    mean = Figure.mean_of(seeds)
    assert mean.value == 50 and np.ptp(mean.interval) > 3 * np.ptp(seeds[0].interval)
    better = Figure.mean_of([Figure(own.value + 1, own.resampled + 1) for own in seeds])
    assert (better - mean).interval == pytest.approx([1, 1])


def test_all_missing_inputs_are_listed_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)instances_train2017.*lvis_v1_val.*cc3m.*miil_21k"):
        main(["reproduce", "mmcdet/table5", "--output", str(tmp_path / "out")])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("error::RuntimeWarning")  # some resamplings have no novel box
def test_a_table_is_run_and_gives_what_one_command_gives(
    tiny_config_file, tiny_settings, tmp_path, monkeypatch
):
    def in_this_process(command, check):
        main(command[3:])
        return subprocess.CompletedProcess(command, 0)

    settings = tiny_settings | TINY_MODELS["mmcdet/ovcoco_r50_c4.yaml"]
    words = [word if isinstance(word, str) else json.dumps(word) for word in as_overrides(settings)]
    command = ["reproduce", "mmcdet/table1", "--output", str(tmp_path), *words]
    with monkeypatch.context() as patch:
        patch.setattr("mmcdet.cli.reproduce.subprocess.run", in_this_process)
        main(command)
    main(["train", "--config-file", tiny_config_file(), "--output", str(tmp_path / "whole")])
    (staged,) = tmp_path.glob("full/runs/stage2-*/model_final.pth")
    whole = torch.load(tmp_path / "whole/model_final.pth")["model"]
    assert_close(torch.load(staged)["model"], whole, atol=0, rtol=0)

    text = (tmp_path / "full/mmcdet-table1.md").read_text()
    novel = json.loads((tmp_path / "whole/results.json").read_text())["demo_val"]["bbox"][
        "AP50-novel"
    ]
    assert f"| MMC-Det | 33.5 | {novel:.1f} [" in text
    assert "| Detic (quoted) | 27.8 | - |" in text
    assert "MMC-Det,Novel,False,33.5," in (tmp_path / "full/mmcdet-table1.csv").read_text()


def test_a_resampling_scores_as_the_data_set_with_those_copies(tmp_path):
    from test_scoring import made_up_truth, noisy_predictions

    from mmcdet.data.builtin.catalog import DataSpec

    def load(truth, rows):
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        spec = DataSpec("", "", str(tmp_path / "truth.json"), novel=["class 1"])
        return read_predictions(tmp_path / "rows.json", spec)

    truth = made_up_truth()
    rows = [
        row | {"score": row["score"] + 1e-6 * i}
        for i, row in enumerate(noisy_predictions(truth, 30))
    ]
    weights = np.random.default_rng(0).integers(3, size=(1, 20))
    copies = dict(
        zip(sorted(image["id"] for image in truth["images"]), weights[0].tolist(), strict=True)
    )

    def copied(entries, key):
        return [e | {key: 10 * e[key] + n} for e in entries for n in range(copies[e[key]])]

    ours = resampled_ap50(*load(truth, rows), weights)
    truth |= {
        "images": copied(truth["images"], "id"),
        "annotations": copied(truth["annotations"], "image_id"),
    }
    plain = score_detections(*load(truth, copied(rows, "image_id")))["bbox"]
    assert {key: value.item() for key, value in ours.items()} == pytest.approx(
        {key: plain[key] for key in ours}
    )
