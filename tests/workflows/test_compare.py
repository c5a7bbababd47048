"""`mmcdet compare`, on folders whose differences are known."""

import json
import re
import shutil

import pytest
import yaml

from mmcdet.cli import main

BOX, IMAGES = [10, 10, 50, 50], 30


def write_truth(path, **image_fields):
    images = [
        {"id": i, "file_name": f"{i}.jpg", "width": 99, "height": 99, **image_fields}
        for i in range(IMAGES)
    ]
    boxes = [
        {"id": 2 * i + k + 1, "image_id": i, "category_id": k, "bbox": BOX}
        for i in range(IMAGES)
        for k in (0, 1)
    ]
    categories = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return path


def evaluation(folder, truth, dogs):
    """It finds half of the cats, and so many dogs."""
    rows = [
        {"image_id": i, "category_id": k, "bbox": BOX, "score": 0.9}
        for k, count in enumerate([IMAGES // 2, dogs])
        for i in range(count)
    ]
    (file := folder.with_suffix(".json")).write_text(json.dumps(rows))
    main(["eval", "--predictions", str(file), "--boxes", str(truth), "--output", str(folder)])
    return folder


def as_run(folder, truth, stage, **settings):
    """Lays an evaluation out as a run that kept `stage`."""
    results = json.loads((folder / "results.json").read_text())
    (folder / stage).mkdir()
    shutil.move(results["val"]["protocol"].pop("predictions"), folder / stage / "predictions.json")
    for place in (folder, folder / stage):
        (place / "results.json").write_text(json.dumps(results))
    data = {"TEST": [{"boxes": str(truth), "images": ""}]}
    config = {"STAGES": ["first", "last"], "DATASETS": data, "OUTPUT_DIR": str(folder)}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | settings))


@pytest.fixture
def truth(tmp_path):
    return write_truth(tmp_path / "val.json")


@pytest.fixture
def pair(tmp_path, truth):
    return evaluation(tmp_path / "a", truth, 15), evaluation(tmp_path / "b", truth, 30)


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["compare", *map(str, arguments)])
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


def interval(output, row):
    return [float(end) for end in re.search(rf"\n {row} .*\[(.+), (.+)\]", output).groups()]


@pytest.mark.parametrize("kept", ["start-model", "first", "last"])
def test_runs_differ_in_config_scores_and_classes(pair, truth, compare, tmp_path, kept):
    as_run(pair[0], truth, "last", SOLVER={"BASE_LR": 0.1, "MAX_ITER": 7})
    as_run(pair[1], truth, kept, SOLVER={"BASE_LR": 0.2, "MAX_ITER": 7})
    if kept != "last":
        shutil.copytree(pair[0] / "last", pair[1] / "last")
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    output = compare(*pair)
    assert "SOLVER.BASE_LR 0.1 0.2" in output
    assert "MAX_ITER" not in output and "OUTPUT_DIR" not in output
    assert "AP50 50.5 75.2 +24.8 [" in output and "spread between seeds" in output
    # A share of one half among 30 pictures is known to within 18 points.
    assert interval(output, "dog") == pytest.approx([49.5 - 18, 49.5 + 18], abs=3)
    assert "\n cat " not in output
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_intervals_are_paired(pair, truth, compare):
    output = compare(pair[0], pair[0], "--boxes", truth)
    assert interval(output, "AP50") == [0, 0] and "None moved" in output


def test_evaluations_need_their_labels_for_intervals(pair, truth, compare):
    output = compare(*pair)
    assert "AP50 50.5 75.2 +24.8\n" in output and "--dataset or --boxes" in output
    assert interval(compare(*pair, "--boxes", truth), "AP50")[0] > 0


def test_other_labels_get_scores_but_no_intervals(pair, truth, compare, tmp_path):
    (tmp_path / "new").mkdir()
    other = evaluation(tmp_path / "c", write_truth(tmp_path / "new/val.json", width=80), 20)
    output = compare(*pair, other, "--boxes", truth)
    assert "No intervals for #3: it was scored on other labels" in output
    assert "labels_digest" in output and re.search(r"\n dog .*\] \+15\.8\n", output)


def test_lvis_gets_no_intervals(tmp_path, compare):
    truth = write_truth(tmp_path / "val.json", neg_category_ids=[], not_exhaustive_category_ids=[])
    folder = evaluation(tmp_path / "a", truth, 15)
    assert "only for COCO AP, and this is LVIS AP" in compare(folder, folder, "--boxes", truth)


def test_changed_or_lost_files_are_not_resampled(pair, truth, compare):
    shutil.copy(pair[0].with_suffix(".json"), pair[1].with_suffix(".json"))
    assert "b.json no longer gives the scores" in compare(*pair, "--boxes", truth)
    pair[1].with_suffix(".json").unlink()
    assert "the predictions cannot be read" in compare(*pair, "--boxes", truth)
    file = pair[1] / "results.json"
    file.write_text(file.read_text().replace("labels_digest", "other"))
    assert "does not record its labels" in compare(*pair, "--boxes", truth)
    file.write_text("{}")
    assert "#2 was not scored on val" in compare(*pair)


def test_mistakes_name_the_path_and_the_fix(pair, compare, tmp_path):
    first, second = pair
    with pytest.raises(SystemExit, match="Give a second folder"):
        compare(first)
    with pytest.raises(SystemExit, match="nowhere is not a folder"):
        compare(first, tmp_path / "nowhere")
    with pytest.raises(SystemExit, match="Unknown data set"):
        compare(*pair, "--dataset", "typo")
    (second / "config.yaml").write_text("[")
    with pytest.raises(SystemExit, match=r"config\.yaml is not a config"):
        compare(*pair)
    (second / "results.json").write_text('{"AP": 3}')
    with pytest.raises(SystemExit, match=r"results\.json is not mmcdet's"):
        compare(*pair)
    (second / "results.json").unlink()
    with pytest.raises(SystemExit, match=r"b has no results\.json.*--resume"):
        compare(*pair)
