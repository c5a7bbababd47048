import dataclasses
import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_values_and_gradients, with_samples
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torchvision.ops import box_iou, generalized_box_iou, sigmoid_focal_loss

from aligndet.assignment import assign, make_anchors
from aligndet.concepts import ClassSampler, caption_concepts, grounding_concepts
from aligndet.focal import focal_loss_sum
from aligndet.head import Cells
from aligndet.objectives import Questions
from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.cli import main
from mmcdet.data.builtin import odinw
from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import SampleText
from mmcdet.engine.feed import announce
from mmcdet.engine.progress import read_metrics
from mmcdet.modeling.detector import Targets
from mmcdet.text.concepts import ConceptVocabulary
from mmcdet.text.parser import parse_captions
from mmcdet.workflows.odinw import summarise

ATSS = "aligndet/swin_t.yaml"
SCORES = ["objectness", "objectness_by_text", "class", "iou", "centerness", "similarity"]


def pyramid(height, width, strides):
    sizes = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]
    levels = [make_anchors(size, s, 8, "cpu") for size, s in zip(sizes, strides, strict=True)]
    return torch.cat(levels), [len(level) for level in levels]


def test_assignment_equals_mmdetections(shared):
    reference = json.loads((shared / "reference/atss_assignment.json").read_text())
    anchors, sizes = pyramid(reference["height"], reference["width"], reference["strides"])
    boxes = [torch.tensor(case["boxes"]).reshape(-1, 4) for case in reference["cases"]]
    matches = assign(anchors, sizes, pad_sequence(boxes, batch_first=True), 9)
    for row, case in zip(matches.tolist(), reference["cases"], strict=True):
        assert [[a, box] for a, box in enumerate(row) if box >= 0] == case["positives"]


def test_batched_assignment_equals_a_loop():
    anchors, sizes = pyramid(64, 96, [8, 16, 64])
    corners = torch.rand(3, 6, 2) * 50
    boxes = torch.cat([corners, corners + 5 + torch.rand(3, 6, 2) * 60], dim=2)
    counts = [6, 0, 2]
    points, expected = (anchors[:, :2] + anchors[:, 2:]) / 2, torch.full((3, len(anchors)), -1)
    for image, count in enumerate(counts):
        boxes[image, count:], best = 0, torch.zeros(len(anchors))
        for index, box in enumerate(boxes[image, :count]):
            distance = (points - (box[:2] + box[2:]) / 2).norm(dim=1)
            levels = torch.arange(len(anchors)).split(sizes)
            candidates = torch.cat([level[distance[level].argsort()[:9]] for level in levels])
            iou = box_iou(anchors, box[None])[:, 0]
            for a in candidates:
                inside = min(*(points[a] - box[:2]), *(box[2:] - points[a])) > 0.01
                if inside and best[a] < iou[a] >= iou[candidates].mean() + iou[candidates].std():
                    best[a], expected[image, a] = iou[a], index
    assert len(expected.unique()) > 4
    assert torch.equal(assign(anchors, sizes, boxes, 9), expected)


def test_focal_loss_equals_torchvisions():
    logits = (4 * torch.randn(2, 30, 5)).double().requires_grad_()
    rows, ones = torch.rand(2, 30).argsort()[:, :12], torch.rand(2, 12, 5) < 0.3
    targets = torch.zeros(2, 30, 5).bool().scatter(1, rows[..., None].expand_as(ones), ones)
    stock = sigmoid_focal_loss(logits, targets.double(), 0.25, 2, "sum")
    ours = focal_loss_sum(logits, rows, ones, 0.25, 2)
    assert_same_values_and_gradients(ours, stock, [logits])


def test_box_losses_follow_the_recipe(tiny_trainer):
    trainer = tiny_trainer(ATSS, SOLVER__MIXING="together")
    detector, sample = trainer.method.detector, trainer.steps[0][0].samples[0]
    labels = torch.arange(len(sample.boxes))
    canvas = Canvas.of([sample])
    images = detector.images(canvas)
    cells = detector.cells(images)
    (matches,) = assign(cells.anchors, cells.level_sizes, sample.boxes[None], 9)
    logits = detector.alignment(cells.class_features[0], detector.class_vectors)
    targets, giou, weights, bce = torch.zeros_like(logits), [], [], []
    for a in (matches >= 0).nonzero()[:, 0]:
        box, anchor = sample.boxes[matches[a]], cells.anchors[a]
        targets[a, labels[matches[a]]] = 1
        (left, top), (right, bottom) = (
            anchor.view(2, 2).mean(0) - box[:2],
            box[2:] - anchor.view(2, 2).mean(0),
        )
        weights.append(
            (min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom)).sqrt()
        )
        predicted = detector.box_coder.apply_deltas(cells.deltas[0, a][None], anchor[None])
        giou.append(weights[-1] * (1 - generalized_box_iou(predicted, box[None])[0, 0]))
        bce.append(F.binary_cross_entropy_with_logits(cells.centerness[0, a], weights[-1]))
    plain = {
        "loss_align": sigmoid_focal_loss(logits, targets, reduction="sum") / len(bce),
        "loss_giou": 2 * sum(giou) / sum(weights),
        "loss_centerness": 0.8 * sum(bce) / len(bce),
    }
    assert_close(
        detector.box_losses(
            detector.box_sums(
                images, detector.targets(canvas, [labels.tolist()]), detector.class_vectors
            )
        ),
        plain,
    )

    twice = Targets(sample.boxes[None, [0, 0, 0]], torch.tensor([[4, 2, 4]]), None, None)
    positives, targets = detector.match(cells, twice.boxes), torch.zeros_like(logits)
    targets[positives.anchors[positives.mask][:, None], [2, 4]] = 1
    sums = detector.alignment_sums(cells, positives, twice, detector.class_vectors, None)
    assert 0 < 2 * sums["positives"] == targets.sum()
    assert_close(sums["align"], sigmoid_focal_loss(logits, targets, reduction="sum"))


@pytest.mark.parametrize("score", SCORES)
@torch.no_grad()
def test_with_random_features_the_matching_caption_has_no_advantage(tiny_trainer, score):
    pairs = tiny_trainer(ATSS, ALIGNDET__PROPOSALS__SCORE=score).method.pairs
    pairs.detector.alignment.projection.weight.mul_(10)
    size, (anchors, _) = 200, pyramid(64, 64, [8])
    features = torch.randn(2, size, 64, 64)
    cells = Cells(
        *features, features[0], torch.randn(size, 64, 4), torch.randn(size, 64), anchors, [(8, 8)]
    )
    names = [[f"{text} {concept}" for concept in range(3)] for text in range(size)]
    questions = Questions.embed(names, lambda pool: F.normalize(torch.randn(len(pool), 24)))

    def mean_rank(scores):
        """Of the matching pair among its text's images: 0.5 by chance, give or take 0.02."""
        return (scores < scores.diagonal()).float().mean().item()

    for nms in (1.0, 0.7):
        pairs.selector.nms_threshold = nms
        proposals = pairs.selector(
            pairs.detector, cells, torch.full((size, 1, 4), 64.0), questions.vectors
        )
        for matching, keep in itertools.product(["one_to_many", "one_to_one", "bbox"], [0.5, 1.0]):
            setting = dataclasses.replace(pairs, matching=matching, keep_share=keep)
            assert mean_rank(setting.scores(proposals, questions)) == pytest.approx(0.5, abs=0.08)

    # The same measure does show a leak: here each image keeps only what fits its own caption.
    regions, concepts = pairs.operands(proposals, questions)
    fit = (regions @ concepts.mT).amax(dim=2)
    proposals.mask &= fit >= fit.median(dim=1, keepdim=True).values
    assert mean_rank(pairs.scores(proposals, questions)) > 0.6


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("matching", ["one_to_many", "one_to_one", "bbox"])
def test_every_row_of_table_1_trains_all_three_sources(tiny_trainer, score, matching):
    trainer = tiny_trainer(
        ATSS,
        SOLVER__MIXING="together",
        ALIGNDET__PROPOSALS__SCORE=score,
        ALIGNDET__MATCHING=matching,
    )
    scalars = trainer.compute_gradients(announce(trainer.steps[0])).read()
    assert min(scalars[f"loss_{name}"] for name in ("align", "grounding", "contrastive")) > 0
    assert ("loss_proposal" in scalars) == (score in SCORES[:4])
    assert all(weight.grad.any() for weight in trainer.method.extras.parameters())
    assert trainer.method.text_encoder.network.embeddings.word_embeddings.weight.grad.any()


@pytest.mark.parametrize("matching", ["one_to_many", "one_to_one", "bbox"])
def test_the_bias_of_the_objectness_matters(tiny_trainer, matching):
    gradients = []
    for bias in (0.0, 4.0):
        trainer = tiny_trainer(
            ATSS,
            SOLVER__SOURCES=["captions"],
            ALIGNDET__MATCHING=matching,
            ALIGNDET__PROPOSALS__BIAS=bias,
        )
        trainer.compute_gradients(announce(trainer.steps[0])).read()
        gradients.append(trainer.method.pairs.selector.visual.weight.grad)
    assert not torch.allclose(*gradients, rtol=0.05)


def test_grounding_data_does_not_train_the_boxes(tiny_trainer):
    trainer = tiny_trainer(ATSS, SOLVER__SOURCES=["grounding"])
    trainer.compute_gradients(announce(trainer.steps[0])).read()
    head = trainer.method.detector.head
    assert head.class_tower[0].weight.grad.any()
    assert not head.box_tower[0].weight.grad.any()


def test_a_batch_with_no_boxes_and_no_concepts_trains(tiny_trainer):
    trainer = tiny_trainer(ATSS, SOLVER__MIXING="together")
    empty = {"boxes": torch.zeros(0, 4), "polygons": (), "text": SampleText(0)}
    shares = [with_samples(share, **empty) for share in trainer.steps[0]]
    scalars = trainer.take_step(announce(shares)).read()
    assert scalars["loss_giou"] == scalars["loss_contrastive"] == 0 < scalars["loss_align"]


def test_detection_negatives_are_near_but_never_synonyms():
    names = ["Dog", "dogs", "Monitor/TV", "tv", "wolf", "fox", *(f"thing {i}" for i in range(30))]
    vectors = F.normalize(torch.randn(len(names), 200))
    vectors[[1, 4, 5]] = F.normalize(vectors[0] + 0.3 * vectors[[1, 4, 5]])
    sampler, drawn = ClassSampler(names, 6, nearest_share=0.5), set()
    for seed in range(10):
        texts = [SampleText(seed, ("Dog", "tv", "Dog")), SampleText(0, tuple(names[6:14]))]
        ids, mask = sampler(texts, vectors)
        labels = ids[0, mask[0]].tolist()
        assert labels[:2] == [0, 3] and ids[1, mask[1]].tolist() == list(range(6, 14))
        assert len(set(labels)) == 6
        assert set(labels) & set(range(6)) == {0, 3, 4, 5}
        drawn.update(labels)
    assert len(drawn) > 12


def test_on_federated_data_verified_absent_classes_replace_the_nearest():
    names = [f"class {number}" for number in range(40)]
    vectors = F.normalize(torch.randn(40, 16))
    vectors[[1, 2]] = F.normalize(vectors[0] + 0.1 * vectors[[1, 2]])
    absent = (names[30], names[31], "a class with no training box")
    texts = [SampleText(seed, (names[0],), absent=absent) for seed in range(20)]
    ids, mask = ClassSampler(names, 5, nearest_share=0.5)(texts, vectors)
    assert mask.all() and all({0, 30, 31} <= set(row) for row in ids.tolist())
    assert (ids == 1).sum() < 6  # as often as any other


@pytest.mark.parametrize(("score", "counts"), [("objectness", False), ("objectness_by_text", True)])
def test_whether_the_text_can_change_the_ranking(score, counts, tiny_trainer):
    trainer = tiny_trainer(ATSS, ALIGNDET__PROPOSALS__SCORE=score, SOLVER__SOURCES=["boxes"])
    detector, selector = trainer.method.detector, trainer.method.pairs.selector
    trainer.compute_gradients(announce(trainer.steps[0]))
    assert all(weight.grad.abs().sum() > 0 for weight in selector.parameters())
    if counts:
        selector.text_weight.data.fill_(1)
    images = detector.images(trainer.steps[0][0].canvases[0])
    first, second = (
        selector(detector, detector.cells(images), images.limits, vectors).boxes
        for vectors in F.normalize(torch.randn(2, 3, trainer.method.text_encoder.width), dim=2)
    )
    assert torch.equal(first, second) != counts


def test_grounding_negatives_are_absent_from_the_caption():
    text = SampleText(0, ("two man", "man"), "Two men sit on a bench")
    dictionary = ["a tall man", "person", "the benches", "bench_(seat)", "a dog"]
    assert set(grounding_concepts(text, dictionary, 100)) == {"two man", "man", "person", "a dog"}


def test_a_pairs_concepts():
    caption = "A red bus near two trees"
    text = SampleText(0, (), caption, tuple(next(parse_captions([caption]))))
    found = caption_concepts(text, ["caption", "phrases", "nouns"], ConceptVocabulary([], []), 8)
    assert found == ["a red bus near two tree", "a red bus", "two tree", "bus", "tree"]


@pytest.fixture(scope="module")
def run(tiny_config_file, tiny_clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    config = tiny_config_file(ATSS, TEXT__ENCODER="clip", TEXT__MODEL=tiny_clip, SOLVER__EPOCHS=1)
    main(["train", "--config-file", config, "--output", str(folder)])
    return folder


def test_a_run_takes_an_epoch_of_each_source_and_draws_its_figures(run):
    assert len(read_metrics(run)) == 5 + 2 + 4
    assert "Kept and masked regions" in (run / "report.html").read_text()


def test_the_checkpoint_has_the_trained_text_encoder(run, tiny_clip):
    from mmcdet.text.encoders import ClipEncoder

    model = TrainedModel(run / "model_final.pth", ["MODEL.DEVICE", "cpu"])
    names, stored = model.detector.class_names, model.detector.class_vectors
    assert_close(model.text_encoder.encode_names(names), stored)
    assert not torch.allclose(
        ClipEncoder(tiny_clip, ["{}"], 16).encode_names(names), stored, atol=1e-4
    )


def test_a_classs_score_does_not_depend_on_the_other_names(run):
    inputs = [{"image": 255 * torch.rand(3, 64, 64)}]
    found = []
    for names in (["a long name with many words", "kite", "star"], ["kite"]):
        model = TrainedModel(
            run / "model_final.pth", ["MODEL.DEVICE", "cpu", "TEST.DETECTIONS_PER_IMAGE", 999]
        )
        model.detector.set_vocabulary(names, model.embed(names))
        instances = model.detector(inputs)[0]["instances"]
        found.append(instances[instances.pred_classes == names.index("kite")])
    assert len(found[0]) > 0
    assert_close(found[0].scores, found[1].scores)
    assert_close(found[0].pred_boxes.tensor, found[1].pred_boxes.tensor)


def test_odinw_scores_the_sets_that_are_there(run, scene_folder, tmp_path, monkeypatch):
    for name in ("Aquarium", "pistols"):
        for split in odinw.SPLITS:
            images, boxes = odinw.split_files(name, tmp_path / "odinw" / odinw.FOLDERS[name], split)
            images.mkdir(parents=True, exist_ok=True)
            boxes.write_bytes((scene_folder / "annotations/instances_val.json").read_bytes())
            for picture in (scene_folder / "val").iterdir():
                (images / picture.name).write_bytes(picture.read_bytes())
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    command = [
        "odinw",
        "--weights",
        str(run / "model_final.pth"),
        "--output",
        str(tmp_path / "out"),
    ]
    small = ["INPUT.MIN_SIZE_TRAIN", "64", "INPUT.MIN_SIZE_TEST", "64", "SOLVER.EPOCHS", "1"]
    main([*command, "--fine-tune", *small, "STAGES", "[slower, slowest]", "MODEL.DEVICE", "cpu"])
    results = json.loads((tmp_path / "out/results.json").read_text())
    for mode in ("zero-shot", "fine-tuned"):
        assert list(results[mode]) == ["sets", "mean of 2 sets"]
        assert list(results[mode]["sets"]) == ["Aquarium", "pistols"]
    with pytest.raises(SystemExit, match="has results"):
        main(command)


def test_only_the_whole_benchmark_is_called_odinw_13():
    scores = {name: {"AP": index, "AP50": 1} for index, name in enumerate(odinw.FOLDERS)}
    assert summarise(scores)["ODinW-13"] == {"AP": 6, "AP50": 1}
    scores["mine"] = scores.pop("pothole")
    assert "mean of 13 sets" in summarise(scores)
