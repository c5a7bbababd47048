"""Results are what they say: whose they are, of which names, and under which caps."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from test_own_data import SHORT, words
from test_scoring import KEYS, our_results
from torch.testing import assert_close

from mmcdet import Detector
from mmcdet.cli import main
from mmcdet.evaluation import crowding, scoring
from mmcdet.text.encoders import BertEncoder, ClipEncoder

PROMPTS = ["a photo of a {}.", "{}", "there is a {} in the scene."]


def train(config, folder, *arguments):
    main(["train", "--config-file", config, "--output", str(folder), *map(str, arguments)])
    return next(iter(json.loads((folder / "results.json").read_text()).values()))


@pytest.fixture(scope="module")
def config(tiny_config_file):
    return tiny_config_file(
        STAGES=["stage1"], SOLVER__MAX_ITER=1, MODEL__ROI_HEADS__SCORE_THRESH_TEST=0
    )


@pytest.fixture(scope="module")
def start(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    train(config, folder)
    return folder / "model_final.pth"


def test_a_config_that_goes_on_from_weights_is_scored_alone(config, start, tmp_path):
    result = train(config, tmp_path, "--weights", start)
    assert torch.load(tmp_path / "model_final.pth")["earlier"] is None
    assert result["protocol"]["answered_by"] == {"this": list(result["per_class"])}
    assert result["protocol"]["precision"] in ("float32", "bfloat16")


def test_the_protocol_says_which_model_answered(start, scene_specs, tmp_path):
    boxes, val = scene_specs["demo_boxes"], scene_specs["demo_val"]
    data = ["--boxes", boxes.boxes, "--images", boxes.images, "--output", str(tmp_path)]
    data += ["--val-boxes", val.boxes, "--val-images", val.images]
    settings = SHORT | {"TEST.DTYPE": "bfloat16", "TEST.KEEP_BEST": False}
    main(["train", "--weights", str(start), *data, *words(settings)])
    protocol = json.loads((tmp_path / "results.json").read_text())["val"]["protocol"]
    assert "circle" in protocol["answered_by"]["this"]
    assert set(val.novel) <= set(protocol["answered_by"]["earlier"])
    assert protocol["precision"] == "bfloat16"
    assert "<b>earlier</b>" in (tmp_path / "report.html").read_text()


def test_a_name_is_encoded_as_typed_unless_it_was_trained(start, tiny_bert):
    names = ["adidas", "adida", "Siemens", "two dogs", "red_stars", "Circles", "Stars"]
    _, (question,) = Detector.load(start).questions(names, None)
    encoder = BertEncoder(tiny_bert, "contextual", ["a {}"], 64).eval()
    wanted = []
    for text in ["adidas", "adida", "Siemens", "two dogs", "red stars", "circle", "star"]:
        states = encoder.encode_captions([f"a {text}"]).states[0, 2:-1]
        wanted.append(torch.nn.functional.normalize(states.sum(dim=0), dim=0))
    assert_close(question.vectors, torch.stack(wanted))
    assert_close(encoder.encode_names(["adidas"])[0], wanted[1])  # training's spelling stays


def test_clip_encodes_new_names_with_fewer_tokens_and_the_same_vectors(tiny_clip):
    encoder, tokens = ClipEncoder(tiny_clip, PROMPTS, 16).eval(), []
    names = [" ".join(["red"] * (n % 3) + [f"thing {n}"]) for n in range(100)] + [
        "very " * 30 + "x"
    ]
    encoder.network.transformer.register_forward_pre_hook(
        lambda _, given: tokens.append(given[0].shape[:2].numel())
    )
    plain, plain_tokens = encoder.encode_names(names), sum(tokens)
    assert_close(encoder.encode_phrases(names), plain)
    assert sum(tokens) - plain_tokens < 0.7 * plain_tokens


def test_many_new_names_are_announced(start, scene_folder, tmp_path, capsys):
    names = ",".join(f"thing {n}" for n in range(300))
    options = ["--classes", names, "--threshold", "0", "--output", str(tmp_path), "--no-drawing"]
    main(["predict", str(scene_folder / "val/0001.png"), "--weights", str(start), *options])
    output = capsys.readouterr().out
    assert "Encoding 300 new names" in output and "cap of 100 boxes" in output


def crowd(count, side=1000, pictures=2):
    rng = random.Random(0)
    boxes = [
        {
            "id": count * image + n + 1,
            "image_id": image,
            "category_id": 1 + (n % 5 == 0),
            "bbox": [rng.uniform(0, side), rng.uniform(0, side), size, size],
            "area": size**2,
            "iscrowd": 0,
        }
        for image in range(pictures)
        for n, size in enumerate(rng.uniform(10, 50) for _ in range(count))
    ]
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png"} for n in reversed(range(pictures))],
        "annotations": boxes,
        "categories": [{"id": 1, "name": "circle"}, {"id": 2, "name": "square"}],
    }


def test_perfect_predictions_of_a_crowd_score_100_unless_a_protocol_is_named(tmp_path):
    truth = crowd(1000)
    rows = [box | {"score": 0.9} for box in truth["annotations"]]
    own = our_results(tmp_path, truth, rows)
    assert own["bbox"]["AP"] == pytest.approx(100)
    assert own["protocol"]["cap_per_image_and_class"] == 2000
    fixed = our_results(tmp_path, truth, rows, "--protocol", "coco", "--overwrite")
    assert fixed["bbox"]["AP"] < 35 and fixed["protocol"]["cap_per_image_and_class"] == 100


def test_a_built_in_data_set_keeps_its_caps(tmp_path, monkeypatch):
    truth, file = crowd(300), tmp_path / "coco/annotations/instances_val2017.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(truth))
    (tmp_path / "p.json").write_text(json.dumps([b | {"score": 1} for b in truth["annotations"]]))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    main(["eval", "--predictions", "p.json", "--dataset", "coco_2017_val"])
    result = json.loads((tmp_path / "output/eval-1/results.json").read_text())["coco_2017_val"]
    assert result["per_class"]["circle"]["AP"] == pytest.approx(100 * 42 / 101)


def test_a_crowd_scored_in_parts_equals_pycocotools(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "CROWDED_PAIRS", 0)
    monkeypatch.setattr(crowding, "PAIRS_AT_ONCE", 500)
    truth, rng = crowd(150, side=150), random.Random(1)
    for box in truth["annotations"][::40]:
        box["iscrowd"] = 1
    rows = [
        box | {"bbox": [x + rng.gauss(0, 2) for x in box["bbox"]], "score": round(rng.random(), 1)}
        for box in truth["annotations"] * 3
    ]
    ours = our_results(tmp_path, truth, rows)["bbox"]
    stock = COCO(tmp_path / "truth.json")
    scorer = COCOeval(stock, stock.loadRes(rows), "bbox")
    scorer.params.maxDets = [300]
    scorer.evaluate(), scorer.accumulate()
    ap = scorer.eval["precision"][..., 0].mean(axis=(1, 2))
    wanted = [ap[:, 0].mean(), ap[0, 0], ap[5, 0], ap[:, 1].mean(), ap[:, 2].mean()]
    assert [ours[key] for key in KEYS[:5]] == pytest.approx(100 * np.array(wanted), abs=1e-6)


def test_scoring_a_crowd_compares_each_box_with_few_others(tmp_path, monkeypatch):
    pairs, ground_truth = [], scoring._ground_truth

    def counting(dataset, records, *rest, **options):
        pairs.append(sum(len(record["objects"]) ** 2 for record in records))
        return ground_truth(dataset, records, *rest, **options)

    monkeypatch.setattr(scoring, "_ground_truth", counting)
    truth = crowd(3000, side=2000, pictures=1)
    our_results(tmp_path, truth, [box | {"score": 1} for box in truth["annotations"]])
    assert 0 < max(pairs) < 3000 * 50


@pytest.mark.parametrize("way", ["own files", "a config", "only scoring"])
def test_a_models_caps_follow_crowded_data(config, start, tmp_path, way):
    pixels = np.random.default_rng(0).integers(256, size=(2, 200, 200, 3), dtype=np.uint8)
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(tmp_path / f"{number}.png")
    boxes, output = tmp_path / "crowd.json", tmp_path / "out"
    boxes.write_text(json.dumps(crowd(120, side=150)))
    data = ["--boxes", str(boxes), "--images", str(tmp_path)]
    sizes = ["INPUT.MIN_SIZE_TEST", "200", "MODEL.ROI_HEADS.NMS_THRESH_TEST", "1"]
    if way == "only scoring":
        main(["eval", "--weights", str(start), *data, "--output", str(output), *sizes])
    else:
        entry = json.dumps([{"boxes": str(boxes), "images": str(tmp_path)}])
        data += ["--val-boxes", str(boxes), "DATALOADER.DROP_TEST_PICTURES", "false"]
        train(config, output, *(data if way == "own files" else ["DATASETS.TEST", entry]), *sizes)
        found = Detector.load(output / "model_final.pth")(pixels[0], ["circle"], 0)
        assert 120 < len(found) <= 240
    rows = json.loads(next(output.rglob("predictions.json")).read_text())
    assert 120 < sum(row["image_id"] == rows[0]["image_id"] for row in rows) <= 240
