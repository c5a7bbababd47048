"""A command destroys nothing that it did not write, and nothing before it can succeed."""

import contextlib
import json
import resource
import shutil
import subprocess

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_detector import write_video

from mmcdet.cli import main

RECORD = ".mmcdet-files.json"


def run_command(*words):
    main(list(map(str, words)))


def contents(folder):
    """Less the log and the record, which a failed command may add to."""
    files = [p for p in folder.rglob("*") if p.is_file() and p.name not in ("log.txt", RECORD)]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return dict.fromkeys(names, b"mine")


def forget_records(folder):
    """As the released version left its folders."""
    for record in folder.rglob(RECORD):
        record.unlink()


@contextlib.contextmanager
def room_for(size):
    """No file can grow beyond so many bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def config(tiny_config_file):
    return tiny_config_file(
        STAGES=["boxes"],
        SOLVER__MAX_ITER=2,
        DATASETS__TEST_CAPTIONS=[],
        MODEL__ROI_HEADS__SCORE_THRESH_TEST=0,
    )


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_command("train", "--config-file", config, "--output", folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def train(config, run):
    return lambda *words: run_command("train", "--config-file", config, "--output", run, *words)


@pytest.fixture
def predict(finished):
    options = ["--weights", finished / "model_final.pth", "--threshold", 0]
    return lambda *words: run_command("predict", *options, *words)


@pytest.fixture
def photos(scene_folder, tmp_path):
    return shutil.copytree(scene_folder / "val", tmp_path / "photos")


@pytest.fixture
def score(finished, scene_specs):
    def evaluate(*words, predictions=finished / "boxes/predictions.json"):
        boxes = scene_specs["demo_val"].boxes
        run_command("eval", "--predictions", predictions, "--boxes", boxes, *words)

    return evaluate


def test_the_old_run_survives_a_new_one_that_cannot_train(train, run, scene_specs, tmp_path):
    before = contents(run)
    elsewhere = {"boxes": scene_specs["demo_boxes"].boxes, "images": str(tmp_path)}
    (tmp_path / "cut.pth").write_bytes(before["model_final.pth"][:999])
    for words, message in [
        (["MODEL.DEVICE", "cuda:99"], "cannot be used"),
        (["TEXT.MODEL", tmp_path / "brt"], "cannot load"),
        (["MODEL.WEIGHTS", tmp_path / "cut.pth"], "cut off"),
        (["DATASETS.TRAIN", json.dumps([elsewhere])], "are not in"),
        (["DATASETS.TEST", json.dumps([elsewhere])], "14 of its pictures are unreadable"),
        (["MODEL.PIXEL_STD", "[0, 0, 0]"], "is nan"),  # only a step shows this
    ]:
        with pytest.raises(SystemExit, match=message):
            train("--overwrite", *words)
        assert contents(run) == before
    with pytest.raises(SystemExit, match="already holds a run"):
        train()


def test_the_old_run_is_kept_aside_until_the_new_one_has_ended(train, run, monkeypatch):
    def fail(*_):
        raise MemoryError

    old = (run / "model_final.pth").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("mmcdet.workflows.scoring.evaluate_with_config", fail)
        train("--overwrite", "SEED", 5)
    assert (run / ".replaced-run/model_final.pth").read_bytes() == old
    train("--resume", "SEED", 5)
    assert torch.load(run / "model_final.pth")["config"]["SEED"] == 5
    assert not (run / ".replaced-run").exists()


@pytest.mark.parametrize("has_record", [True, False])
def test_overwriting_a_run_removes_its_files_and_no_others(train, run, has_record):
    if not has_record:
        forget_records(run)
    old_events = set(run.glob("events.*"))
    theirs = write_files(
        run,
        *("exp1/last.pth", "exp1/results.json", "boxes/predictions_paper.json"),
        *("events.out.tfevents.1.other", ".download.partial"),
    )
    train("--overwrite", "STAGES", "[stage1]")
    assert contents(run).items() >= theirs.items()
    assert [path.name for path in (run / "boxes").iterdir()] == ["predictions_paper.json"]
    assert old_events and not old_events & set(run.iterdir())


def test_a_run_with_no_record_resumes(train, run):
    forget_records(run)
    train("--resume", "SOLVER.MAX_ITER", 3)
    events = EventAccumulator(str(run)).Reload().Scalars("total_loss")
    rows = map(json.loads, (run / "metrics.json").read_text().splitlines())
    assert [event.step for event in events] == [0, 1, 2]
    assert [event.value for event in events] == pytest.approx([row["total_loss"] for row in rows])


@pytest.mark.parametrize("command", ["train", "demo"])
@pytest.mark.parametrize("name", ["results.json", "boxes/last.pth", "config.yaml"])
def test_training_never_replaces_a_foreign_file(config, tmp_path, command, name):
    write_files(tmp_path, name)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit, match="never replaced"):
        run_command(command, "--config-file", config, "--output", tmp_path, "--overwrite")
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == "mine"


def test_a_record_cannot_point_out_of_its_folder(train, run, tmp_path):
    theirs = write_files(tmp_path / "home", "a.txt", "b.txt", "c.txt")
    (run / "link").symlink_to(tmp_path / "home")
    names = ["../home/a.txt", str(tmp_path / "home/b.txt"), "link/c.txt"]
    entries = json.loads((run / RECORD).read_text())
    entries += [{"file": name, "command": "train"} for name in names]
    (run / RECORD).write_text(json.dumps(entries))
    with pytest.raises(SystemExit, match="link to another place"):
        train("--overwrite")
    (run / "link").unlink()
    train("--overwrite")
    assert contents(tmp_path / "home") == theirs


@pytest.mark.parametrize("has_record", [True, False])
def test_predicting_again_removes_old_drawings_only(predict, photos, tmp_path, has_record):
    output = tmp_path / "out"
    predict(photos, "--output", output)
    assert (output / RECORD).exists() and (output / "drawn" / RECORD).exists()
    if not has_record:
        forget_records(output)
    (output / "drawn/0002.jpg").unlink()
    theirs = write_files(output, "drawn/mine.jpg", "notes.txt")
    shutil.copy(photos / "0001.png", photos / "mine.png")
    predict(photos / "mine.png", "--output", output, "--overwrite")
    assert contents(output).items() >= theirs.items()
    assert sorted(path.name for path in output.glob("drawn/*.jpg")) == ["mine-1.jpg", "mine.jpg"]


def test_predict_never_replaces_ground_truth(predict, photos, tmp_path):
    theirs = write_files(tmp_path / "a", "annotations.json")
    with pytest.raises(SystemExit, match="never replaced"):
        predict(photos, "--output", tmp_path / "a", "--overwrite")
    assert contents(tmp_path / "a") == theirs

    predict(photos, "--output", tmp_path / "b")
    corrected = tmp_path / "b/annotations.json"
    corrected.write_text(corrected.read_text().replace('"score"', '"wheel"'))
    for _ in ("with a record", "without"):
        with pytest.raises(SystemExit, match="never replaced"):
            predict(photos, "--output", tmp_path / "b", "--overwrite")
        forget_records(tmp_path / "b")
    assert "wheel" in corrected.read_text()


def test_a_pictures_longest_name_is_drawn(predict, photos, tmp_path):
    predict((photos / "0001.png").rename(photos / f"{'a' * 251}.png"), "--output", tmp_path / "o")
    assert len(list(tmp_path.glob("o/drawn/a*.jpg"))) == 1


def test_predictions_survive_a_command_that_reads_no_picture(predict, photos, tmp_path):
    predict(photos, "--output", tmp_path / "out")
    before = contents(tmp_path / "out")
    write_files(tmp_path, "bad.jpg")
    with pytest.raises(SystemExit, match="None of the inputs"):
        predict(tmp_path / "bad.jpg", "--output", tmp_path / "out", "--overwrite")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("has_record", [True, False])
def test_scores_are_replaced_only_when_asked_and_ready(score, tmp_path, has_record):
    output = tmp_path / "e"
    score("--output", output)
    if not has_record:
        forget_records(output)
    before = contents(output)
    write_files(tmp_path, "bad.json")
    for words, given, message in [
        ([], {}, "Add --overwrite"),
        (["--overwrite"], {"predictions": output / "results.json"}, "is an input"),
        (["--overwrite"], {"predictions": tmp_path / "bad.json"}, "is cut off"),
    ]:
        with pytest.raises(SystemExit, match=message):
            score("--output", output, *words, **given)
        assert contents(output) == before
    score("--output", output, "--overwrite", "--novel", "star")
    assert b"AP50-novel" in contents(output)["results.json"] != before["results.json"]


def test_scoring_keeps_its_input_and_foreign_files(score, finished, scene_specs, tmp_path):
    spec, output = scene_specs["demo_val"], tmp_path / "e"
    data = ["--boxes", spec.boxes, "--images", spec.images, "--output", output]
    run_command("eval", "--weights", finished / "model_final.pth", *data)
    before = contents(output)["predictions.json"]
    score("--output", output, "--overwrite", predictions=output / "predictions.json")
    assert contents(output)["predictions.json"] == before

    theirs = write_files(tmp_path / "site", "report.html")
    with pytest.raises(SystemExit, match="never replaced"):
        score("--output", tmp_path / "site", "--overwrite")
    assert contents(tmp_path / "site") == theirs


def test_an_option_of_one_value_cannot_be_given_twice(score, predict, photos):
    with pytest.raises(SystemExit, match="--predictions is given twice"):
        score("--predictions", "other.json")
    with pytest.raises(SystemExit, match="--classes is given twice"):
        predict(photos, "--classes", "star", "--classes", "moon")


@pytest.mark.parametrize("name", ["results.json", "set/zero-shot/predictions.json"])
def test_odinw_never_replaces_a_foreign_file(finished, scene_specs, tmp_path, name):
    for split in ("train", "valid", "test"):
        folder = shutil.copytree(scene_specs["demo_val"].images, tmp_path / "set" / split)
        shutil.copy(scene_specs["demo_val"].boxes, folder / "_annotations.coco.json")
    theirs = write_files(tmp_path / "out", name)
    options = ["--folder", tmp_path / "set", "--output", tmp_path / "out", "--overwrite"]
    with pytest.raises(SystemExit, match="never replaced"):
        run_command("odinw", "--weights", finished / "model_final.pth", *options)
    assert contents(tmp_path / "out") == theirs


def test_reproduce_never_replaces_a_foreign_file(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("a run was started"))
    monkeypatch.setattr("mmcdet.data.builtin.catalog.check_present", lambda *_: None)
    theirs = write_files(tmp_path, "full/mmcdet-table1.md")
    with pytest.raises(SystemExit, match="never replaced"):
        run_command("reproduce", "mmcdet/table1", "--output", tmp_path)
    assert contents(tmp_path) == theirs


@pytest.mark.parametrize("size", [3000, 30_000])
def test_a_full_disk_leaves_whole_predictions(predict, photos, tmp_path, capsys, size):
    output = tmp_path / "out"
    with pytest.raises(SystemExit, match=r"cannot write .*predictions\.json"), room_for(size):
        predict(photos, "--output", output, "--classes", "star,moon")
    rows = json.loads((output / "predictions.json").read_text())
    assert bool(rows) == (size > 3000)
    for path in output.glob("drawn/*.jpg"):
        Image.open(path).load()
    assert not list(output.rglob("*.partial")) and "Traceback" not in capsys.readouterr().err


def test_a_full_disk_leaves_no_broken_video(predict, photos, tmp_path):
    write_video(tmp_path / "v.mov", [Image.open(path) for path in photos.iterdir()])
    with pytest.raises(SystemExit, match=r"cannot write .*v\.mp4"), room_for(3000):
        predict(
            tmp_path / "v.mov", "--output", tmp_path / "o", "--set", "TEST.DETECTIONS_PER_IMAGE", 1
        )
    assert contents(tmp_path / "o/drawn") == {}
    assert len(json.loads((tmp_path / "o/predictions.json").read_text())) == 5


def test_a_full_disk_stops_training_with_one_message(train, run, capsys):
    with (run / "log.txt").open("a") as log:
        log.write("x" * (49_990 - log.tell()) + "\n")
    before = contents(run)
    with pytest.raises(SystemExit, match=r"cannot write .*last\.pth"), room_for(50_000):
        train("--resume", "SOLVER.MAX_ITER", 4)
    assert contents(run)["boxes/last.pth"] == before["boxes/last.pth"]
    assert (run / "log.txt").read_text().endswith("x\n")
    assert not list(run.rglob("*.partial")) and "Traceback" not in capsys.readouterr().err
    train("--resume", "SOLVER.MAX_ITER", 4)
    assert torch.load(run / "boxes/last.pth")["training"]["step"] == 4
