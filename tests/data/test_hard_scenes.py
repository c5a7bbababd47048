import random
from collections import Counter

from mmcdet.data.builtin.hard_scenes import COMPANIONS, compose
from mmcdet.data.builtin.scenes import BASE, NOVEL, SHAPES, SIDE


def drawn(split, classes):
    for seed in range(600):
        scene = compose(random.Random(seed), split, classes)
        assert all(0 < t.x < SIDE - t.size and 0 < t.y < SIDE - t.size for t in scene.things)
        yield scene, {t.name for t in scene.things}, SHAPES.keys() & set(scene.caption.split())


def test_training_captions_are_ambiguous_incomplete_and_sometimes_wrong():
    counts = Counter()
    for scene, shown, named in drawn("captions", BASE + NOVEL):
        assert len(shown) == 3 and len(named) == 2
        counts["absent"] += bool(named - shown)
        for name in shown & set(NOVEL):
            counts.update(novel=1, accompanied=COMPANIONS[name] in shown, unnamed=name not in named)
        counts["part"] += " in " in scene.caption
    assert 0.85 < counts["accompanied"] / counts["novel"] < 0.99
    assert min(counts["absent"], counts["unnamed"], counts["part"]) > 30


def test_boxed_scenes_show_no_novel_shape_and_name_their_first_two_things():
    for scene, shown, named in drawn("grounding", BASE):
        assert shown <= set(BASE) and named == {thing.name for thing in scene.things[:2]}
