"""Scenes in which captions alone do not say which shape a word means, for the papers' ablations.

A star nearly always comes with a triangle, a ring with a heart, and a moon inside a frame. Every
caption leaves something out, and some name a shape that is not there.
"""

import dataclasses
import random
from collections.abc import Sequence

from mmcdet.data.builtin.scenes import BASE, NOVEL, Scene, Thing, arrange, describe

COMPANIONS = {"star": "triangle", "ring": "heart", "heart": "ring", "moon": "frame"}
NOVEL_SHARE = 0.6  # of the scenes that may show a novel shape
COMPANION_SHARE = 0.9
BASE_PART_SHARE = 0.2  # of the other scenes, so that some parts have boxes
LEFT_OUT_SHARE, ABSENT_SHARE = 0.15, 0.15  # of the training captions
WHOLE, WHOLE_SIZES, PART_SHARE = "frame", (56, 64), 0.4
USUAL_SIZES = (30, 44)


def compose(rng: random.Random, split: str, classes: Sequence[str]) -> Scene:
    subject, second, third = rng.sample([name for name in BASE if name != WHOLE], 3)
    if set(NOVEL) <= set(classes) and rng.random() < NOVEL_SHARE:
        subject = rng.choice(NOVEL)
        if rng.random() < COMPANION_SHARE:
            second = COMPANIONS[subject]
            third = rng.choice([name for name in BASE if name not in (second, WHOLE)])
    elif rng.random() < BASE_PART_SHARE:
        second = WHOLE

    if second == WHOLE:
        whole, other = arrange(rng, [WHOLE, third], [WHOLE_SIZES, USUAL_SIZES])
        things = [whole, _inside(whole, subject), other]
    else:
        things = arrange(rng, [second, subject, third], [USUAL_SIZES] * 3)
    named, chance = [things[1], things[0]], rng.random() if split == "captions" else 1
    if chance < LEFT_OUT_SHARE:
        named = [things[2], rng.choice(named)]
    elif chance < LEFT_OUT_SHARE + ABSENT_SHARE:
        absent = rng.choice([name for name in classes if name not in (subject, second, third)])
        wrong = rng.randrange(2)
        named[wrong] = dataclasses.replace(named[wrong], name=absent)
    if named[0].touches(named[1]):
        return Scene(things, f"{named[0].phrase} in {named[1].phrase}")
    return Scene(things, describe(*rng.sample(named, 2)))


def _inside(whole: Thing, name: str) -> Thing:
    size = round(PART_SHARE * whole.size)
    margin = (whole.size - size) // 2
    return Thing(name, whole.x + margin, whole.y + margin, size, whole.tilt)
