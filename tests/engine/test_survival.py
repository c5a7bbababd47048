"""Real processes that are killed or fail, and data with faults in it."""

import contextlib
import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import TINY_MODELS
from PIL import Image
from torch.testing import assert_close

from mmcdet.cli import main
from mmcdet.config import load_config
from mmcdet.data.files.images import UnreadableImage, read_image
from mmcdet.engine.progress import read_metrics

# Kills itself halfway through writing its n-th checkpoint.
DIES_IN_A_SAVE = """
import os, sys, torch
from mmcdet.cli import main
saves, save = [], torch.save
def fatal_save(content, file):
    save(content, file)
    saves.append(None)
    if len(saves) == int(sys.argv[1]):
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), 9)
torch.save = fatal_save
main(sys.argv[2:])
"""

# Each rank says whether its process group, and so Gloo's threads, are really gone at the end.
WATCHES_ITS_GROUP = """
import sys, weakref, torch.distributed as dist
from mmcdet.cli import main
destroy = dist.destroy_process_group
def watched_destroy():
    group = weakref.ref(dist.group.WORLD)
    destroy()
    print("group is freed" if group() is None else "group is kept")
dist.destroy_process_group = watched_destroy
if __name__ == "__main__":
    main(sys.argv[1:])
"""

IMPATIENT = """
import datetime, sys
from mmcdet.cli import main
from mmcdet.utils import distributed
distributed.HEARTBEAT, distributed.SILENCE = (datetime.timedelta(seconds=n) for n in (0.5, 10))
if __name__ == "__main__":
    main(sys.argv[1:])
"""


def command(config, folder, *arguments):
    return ["train", "--config-file", config, "--output", str(folder), *map(str, arguments)]


@contextlib.contextmanager
def running(*arguments):
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(process, text):
    seen = []
    for line in process.stdout:
        if text in line:
            return
        seen.append(line)
    pytest.fail("".join(seen))


def final_weights(folder):
    content = torch.load(Path(folder) / "model_final.pth")
    return content["model"], content["text_encoder"]["weights"] or {}


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_run_killed_again_and_again_ends_with_the_same_weights(name, tiny_config_file, tmp_path):
    steps = 12 // len(load_config(tiny_config_file(name)).STAGES)
    config = tiny_config_file(name, SOLVER__MAX_ITER=steps, DATALOADER__NUM_WORKERS=1)
    main(command(config, tmp_path / "unbroken"))
    resume = command(config, tmp_path / "broken", "--resume")
    with running("-c", DIES_IN_A_SAVE, "2", *resume) as process:
        assert process.wait(120) == -signal.SIGKILL
    assert list(tmp_path.glob("broken/*/*.partial"))
    with running("-m", "mmcdet", *resume) as process:
        wait_for(process, "step 4/")  # with three stages, this kill falls between the first two
    main(resume)
    assert_close(
        final_weights(tmp_path / "broken"), final_weights(tmp_path / "unbroken"), atol=0, rtol=0
    )
    assert [row["iteration"] for row in read_metrics(tmp_path / "broken")] == list(range(12))
    assert not list(tmp_path.glob("broken/*/*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_to_every_process_saves_and_a_live_run_is_locked(
    tiny_config_file, tmp_path, ranks, number
):
    config = tiny_config_file(
        SOLVER__MAX_ITER=9999, SOLVER__CHECKPOINT_PERIOD=9999, DATALOADER__NUM_WORKERS=1
    )
    with running("-m", "mmcdet", *command(config, tmp_path, "--num-gpus", ranks)) as process:
        wait_for(process, "step 2/")
        with pytest.raises(SystemExit, match="Another run is training"):
            main(command(config, tmp_path, "--overwrite"))
        os.killpg(process.pid, number)
        output = process.communicate(timeout=60)[0]
    step = torch.load(tmp_path / "boxes/last.pth")["training"]["step"]
    assert f"saved after step {step}." in output
    assert "Traceback" not in output and process.returncode != 0


def test_a_loader_worker_outlives_sigterm_for_as_long_as_it_is_needed(tiny_trainer, monkeypatch):
    def signalled_read(*given):
        signal.raise_signal(signal.SIGTERM)
        assert signal.alarm(0) == 0
        return read_image(*given)

    monkeypatch.setattr("mmcdet.data.samples.read_image", signalled_read)
    steps = tiny_trainer(DATALOADER__NUM_WORKERS=1).remaining_steps()
    assert len(next(steps).shares) == 2
    steps.close()
    assert not multiprocessing.active_children()


def test_a_frozen_machine_does_not_hold_the_others(tiny_config_file, tmp_path):
    config, meeting = tiny_config_file(SOLVER__MAX_ITER=9999), (tmp_path / "meeting").as_uri()
    (script := tmp_path / "impatient.py").write_text(IMPATIENT)
    machine = [
        script,
        *command(config, tmp_path / "run", "--num-machines", 2, "--dist-url", meeting),
    ]
    with (
        running(*machine, "--machine-rank", "0") as first,
        running(*machine, "--machine-rank", "1") as second,
    ):
        wait_for(first, "step 2/")
        os.killpg(second.pid, signal.SIGSTOP)
        output = first.communicate(timeout=120)[0]
    assert first.returncode != 0 and "is frozen" in output


@pytest.mark.parametrize("fault", ["cut", "zeros", "full"])
def test_a_faulty_feature_cache_changes_no_result(tiny_trainer, tmp_path, monkeypatch, fault):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("MMCDET_CACHE", str(tmp_path))
    trainer = tiny_trainer("quick/coco_mini_clip.yaml")
    detector, (canvas,) = trainer.method.detector, trainer.steps[0][0].canvases
    pixels = detector.images(canvas).tensor
    wanted, files = detector.features(pixels), list(tmp_path.rglob("*.features"))
    assert len(files) == len(canvas)
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[:-200] + (bytes(100) + content[-100:]) * (fault == "zeros"))
    if fault == "full":
        monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert_close(detector.features(pixels), wanted, atol=0, rtol=0)
    if fault != "full":
        assert files[-1].read_bytes() == content


def test_a_late_step_reads_only_its_own_images(tiny_trainer, monkeypatch):
    trainer, opened = tiny_trainer(SOLVER__MAX_ITER=90_000), []
    monkeypatch.setattr(
        "mmcdet.data.samples.read_image", lambda *given: opened.append(given) or read_image(*given)
    )
    trainer.step = 80_000
    next(trainer.remaining_steps())
    assert len(opened) == 3 + 5


@pytest.fixture
def own_scenes(scene_folder, tiny_config_file, tmp_path):
    """A copy of the scenes that a test may spoil, and a function that gives a config for it."""
    folder = shutil.copytree(scene_folder, tmp_path / "scenes")

    def config(**changes):
        path = Path(tiny_config_file(**changes))
        path.write_text(path.read_text().replace(str(scene_folder), str(folder)))
        return str(path)

    return folder, config


def test_two_ranks_with_nothing_for_one_of_them_score_as_one_does(own_scenes, tmp_path):
    """Nearly every image lacks boxes, and the test set is a single batch."""
    folder, config = own_scenes
    file = folder / "annotations/instances_boxes.json"
    content = json.loads(file.read_text())
    file.write_text(json.dumps(content | {"annotations": content["annotations"][:1]}))
    config = config(
        DATALOADER__FILTER_EMPTY_ANNOTATIONS=False, TEST__IMS_PER_BATCH=5, SOLVER__MAX_ITER=2
    )
    with running("-m", "mmcdet", *command(config, tmp_path / "run", "--num-gpus", 2)) as process:
        output = process.communicate(timeout=240)[0]
        assert process.returncode == 0, output
    main(command(config, tmp_path / "run", "--eval-only"))
    together, alone = (
        json.loads((tmp_path / "run" / part / "predictions.json").read_text())
        for part in ("stage2", "eval")
    )
    assert [row["image_id"] for row in together] == [row["image_id"] for row in alone]
    assert {row["image_id"] for row in alone} == {1, 2, 3, 4, 5}


def test_ranks_free_their_group_before_python_exits(tiny_config_file, tmp_path):
    script = tmp_path / "watch.py"  # a file, because spawned ranks import it again
    script.write_text(WATCHES_ITS_GROUP)
    config = tiny_config_file(SOLVER__MAX_ITER=1)
    with running(script, *command(config, tmp_path / "run", "--num-gpus", 2)) as process:
        output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert output.count("group is freed") == 2, output


def test_when_one_machine_dies_the_other_exits(tiny_config_file, tmp_path):
    config, meeting = tiny_config_file(SOLVER__MAX_ITER=9999), (tmp_path / "meeting").as_uri()
    machine = [
        "-m",
        "mmcdet",
        *command(config, tmp_path / "run", "--num-machines", 2, "--dist-url", meeting),
    ]
    with (
        running(*machine, "--machine-rank", "0") as first,
        running(*machine, "--machine-rank", "1") as second,
    ):
        wait_for(first, "step 2/")
        os.killpg(second.pid, signal.SIGKILL)
        output = first.communicate(timeout=120)[0]
        assert first.returncode != 0, output


def test_unreadable_images_are_replaced_in_training_up_to_a_share(own_scenes, tmp_path, capsys):
    folder, config = own_scenes
    (folder / "boxes/0001.png").unlink()
    (folder / "boxes/0002.png").write_bytes((folder / "boxes/0002.png").read_bytes()[:300])
    arguments = ["STAGES", "[boxes]", "SOLVER.MAX_ITER", 5]
    with pytest.raises(SystemExit, match="2 of the 14 images with boxes are unreadable"):
        main(command(config(), tmp_path / "strict", *arguments))
    main(command(config(DATALOADER__MAX_UNREADABLE_SHARE=0.1), tmp_path / "run", *arguments))
    log = (tmp_path / "run/log.txt").read_text()
    assert all(text in log for text in ("0001.png", "0002.png", "2 unreadable images"))

    (folder / "val/0003.png").unlink()
    with pytest.raises(SystemExit, match=r"0003\.png cannot be read"):
        main(command(config(DATALOADER__NUM_WORKERS=1), tmp_path / "run", "--eval-only"))


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    with pytest.raises(UnreadableImage, match="exceeds limit"):
        read_image(tmp_path / "huge.png", "huge.png")


def test_odd_captions_train_and_stay_text_in_the_report(own_scenes, tmp_path):
    folder, config = own_scenes
    odd = ["", "🐕 ☕", "一只猫 über", "a star " * 150, '<script>alert("a star")</script> & a ring']
    for split in ("captions", "val"):
        file = folder / f"annotations/captions_{split}.json"
        content = json.loads(file.read_text())
        for entry, caption in zip(content["annotations"], odd, strict=False):
            entry["caption"] = caption
        file.write_text(json.dumps(content))
    file = folder / "annotations/instances_val.json"
    file.write_text(file.read_text().replace('"circle"', '"<img src=x>"'))
    main(command(config(), tmp_path / "run"))
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;" in report and "&lt;img src=x&gt;" in report
    assert "<script" not in report and "<img" not in report


def test_check_passes_clean_data_and_writes_no_run(own_scenes, tmp_path, capsys):
    main(["check", *command(own_scenes[1](), tmp_path / "run")[1:]])
    output = capsys.readouterr().out
    assert "demo_boxes (boxes): 14 images" in output
    assert "Training should take" in output
    stars = (own_scenes[0] / "annotations/captions_captions.json").read_text().count("star")
    assert ["star", "(novel)", "0", str(stars)] in [line.split() for line in output.splitlines()]
    assert not (tmp_path / "run").exists()


def test_check_finds_leaks_and_faults_and_training_refuses_novel_boxes(
    own_scenes, tmp_path, capsys
):
    folder, config = own_scenes
    shutil.copy(folder / "val/0002.png", folder / "captions/0007.png")
    (folder / "val/0004.png").write_bytes(b"")
    file = folder / "annotations/instances_boxes.json"
    content = json.loads(file.read_text().replace('"circle"', '"Stars"'))
    content["annotations"][0]["bbox"] = [120, 0, 50, 50]
    file.write_text(json.dumps(content))
    with pytest.raises(SystemExit) as caught:
        main(["check", *command(config(), tmp_path / "run")[1:]])
    for fault in (
        "1 unreadable",
        "with training boxes: star",
        "of demo_val are also in demo_captions",
    ):
        assert fault in str(caught.value)
    assert "0001.png: [120.0, 0.0, 50.0, 50.0]" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="scores star as novel"):
        main(command(config(), tmp_path / "run"))


def test_a_run_outlives_the_reader_of_its_output(tiny_config_file, tmp_path):
    config = tiny_config_file(STAGES=["boxes"], SOLVER__MAX_ITER=1)
    arguments = [sys.executable, "-m", "mmcdet", *command(config, tmp_path)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 0 and b"BrokenPipeError" not in errors
    assert (tmp_path / "report.html").exists()
