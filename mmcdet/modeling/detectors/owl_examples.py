"""Class vectors for OWL, fitted to a few boxes in memory.

Shapes: N pictures, P patches, G boxes of a picture, K classes, D text width.
Boxes are xyxy fractions of the square, and padding is all zeros.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from mmcdet.data.canvas import Canvas
from mmcdet.data.samples import SampleText, looked_for
from mmcdet.modeling.detectors.owl import Owl, Patches
from mmcdet.modeling.detectors.owl_losses import match, owl_sums
from mmcdet.modeling.ops.boxes import centres_of, has_area, lie_in, paired_iou, take
from mmcdet.modeling.ops.padding import padded_ids
from mmcdet.utils.devices import send

STEPS, STEPS_PER_MATCH = 50, 10
OFFSET_RATE, BIAS_RATE = 0.006, 0.05
PULL = 10.0  # towards the first guess; it counts for less as the boxes grow in number
OBJECT_SHARE, LOOK_SHARE, SHRINKAGE = 0.6, 0.5, 3.0
KNOWN_LOOK_SHARE, HALF_KNOWN_BOXES = 0.7, 3  # a known name takes half of that from so many boxes
# The logit that a name gives its examples, less half of the one that "object" gives them, is seldom
# under this if OWL knows the name, and seldom over it if it is made up.
KNOWN_LEAD, TRUST_SLOPE = -3.2, 3.0
CROP_LEAD = 1.0  # what a known name loses when the object's surroundings are cut away
DOUBTFUL_LOGITS, NEAR_IOU = 4.0, 0.1


@torch.no_grad()
def vectors_of_examples(
    detector: Owl,
    canvases: Iterable[Canvas],
    names: Sequence[str],
    named: torch.Tensor,
    is_exhaustive: bool,
    are_crops: Sequence[bool] = (),
) -> torch.Tensor:
    """`fit_vectors`, on the canvases' boxes of the classes `names`."""
    label_of = {name: label for label, name in enumerate(names)}
    parts, boxes, labels = [], [], []
    texts: list[SampleText] = []
    clear = []
    for canvas in canvases:
        with detector.precision():
            own = detector.patches(detector.images(canvas))
        parts.append(vars(own).values())
        texts += [sample.text for sample in canvas]
        doubtful = np.zeros_like(canvas.boxes) if canvas.doubtful is None else canvas.doubtful
        clear.append(
            ~lie_in(centres_of(own.boxes), send(doubtful / detector.side, detector.device))
        )
        for sample in canvas:
            rows = [row for row, name in enumerate(sample.text.box_names) if name in label_of]
            boxes.append(sample.boxes[rows] / detector.side)
            labels.append([label_of[sample.text.box_names[row]] for row in rows])
    if not any(labels):
        return named
    patches = Patches(*map(torch.cat, zip(*parts, strict=True)))
    truth = send(torch.nn.utils.rnn.pad_sequence(boxes, batch_first=True), detector.device)
    ids, _ = padded_ids(labels, detector.device)
    counted = None
    if any(text.asked is not None for text in texts):  # a model made some of the boxes
        truly_boxed = {name for text in texts if text.asked is None for name in text.box_names}
        asked = send(looked_for(texts, names, truly_boxed), detector.device)
        counted = torch.cat(clear)[..., None] & asked[:, None]
    crops = send(are_crops, detector.device) if are_crops else None
    any_object = detector.any_object
    return fit_vectors(patches, truth, ids, named, any_object, is_exhaustive, counted, crops)


def fit_vectors(
    patches: Patches,
    truth: torch.Tensor,
    labels: torch.Tensor,
    named: torch.Tensor,
    any_object: torch.Tensor,
    is_exhaustive: bool,
    counted: torch.Tensor | None = None,
    are_crops: torch.Tensor | None = None,
) -> torch.Tensor:
    """(K, D), from the names' own vectors `named`. A class with no box keeps its name's.

    Unless the boxes are exhaustive, what looks like an example in its picture is no negative.
    Otherwise `counted` (N, P, K) may say where the negatives are. `are_crops` is (N,).
    """
    with torch.no_grad():
        logits = patches.logits(named).maximum(patches.logits(any_object).amax(2, keepdim=True))
        rows = match(logits, patches.boxes, truth, labels)
        members = F.one_hot(labels, len(named)) * (rows >= 0)[..., None]  # (N, G, K)
        mean = patches.vectors.mean(dim=(0, 1))
        lift = mean / mean.square().sum()  # adds about 1 to every patch's product: a bias
        guess, trust = _first_guess(patches, rows, members, named, any_object, mean, are_crops)
        guess = guess + ((named - guess) @ mean)[:, None] * lift
        lifts = (1 - trust) * lift  # a few pictures would only upset a known name's bias
        if not is_exhaustive:
            counted = _sure_negatives(patches, truth, rows, members, guess)

    offsets, biases = torch.zeros_like(named), torch.zeros_like(named[:, :1])
    rates = {offsets.requires_grad_(): OFFSET_RATE, biases.requires_grad_(): BIAS_RATE}
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in rates])
    with torch.enable_grad():
        for step in range(STEPS):
            for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * step / STEPS)) / 2
            logits = patches.logits(guess + offsets + biases * lifts)
            if (step + 1) % STEPS_PER_MATCH == 0:
                rows = match(logits, patches.boxes, truth, labels)
            own = take(patches.boxes, rows.clamp(min=0))
            loss = owl_sums(logits, rows, own, truth, labels, counted)["cls"]
            optimizer.zero_grad()
            (loss + PULL * offsets.square().sum()).backward()
            optimizer.step()
    fitted = (guess + offsets + biases * lifts).detach()
    return fitted.where(members.any(dim=(0, 1))[:, None], named)


def _first_guess(
    patches: Patches,
    rows: torch.Tensor,
    members: torch.Tensor,
    named: torch.Tensor,
    any_object: torch.Tensor,
    mean: torch.Tensor,
    are_crops: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A name's vector if it finds the examples, or else "an object", turned towards their looks.

    Also gives how far each name is trusted (K, 1), from 0 to 1.
    """
    examples = patches.map(lambda values: take(values, rows.clamp(min=0)))
    counts = members.sum(dim=(0, 1))
    shares = members / counts.clamp(min=1)
    an_object = F.normalize(any_object.mean(dim=0, keepdim=True))
    leads = examples.logits(named) - examples.logits(an_object) / 2
    if are_crops is not None:
        leads = leads + CROP_LEAD * are_crops[:, None, None]
    trust = (TRUST_SLOPE * ((shares * leads).sum(dim=(0, 1)) - KNOWN_LEAD)).sigmoid()[:, None]

    # Fisher's direction from all patches to the examples.
    spread = patches.vectors.flatten(0, 1).T.cov()
    spread.diagonal().add_(SHRINKAGE * spread.diagonal().mean())
    gaps = torch.einsum("ngk,ngd->dk", shares, examples.vectors) - mean[:, None]
    looks = F.normalize(torch.linalg.solve(spread, gaps).T)
    room = (1 - (named * looks).sum(dim=1)).clamp(min=0)  # a taught vector has been turned already
    turns = (KNOWN_LOOK_SHARE * counts / (counts + HALF_KNOWN_BOXES)).minimum(room)
    known = named + turns[:, None] * looks
    return (OBJECT_SHARE * an_object + LOOK_SHARE * looks).lerp(known, trust), trust


def _sure_negatives(
    patches: Patches,
    truth: torch.Tensor,
    rows: torch.Tensor,
    members: torch.Tensor,
    guess: torch.Tensor,
) -> torch.Tensor:
    """(N, P, K): 0 where a patch may be one more object of a class that its picture shows."""
    logits = patches.logits(guess)
    of_examples = take(logits, rows.clamp(min=0)).masked_fill(members == 0, torch.inf)
    is_alike = logits > of_examples.amin(dim=1, keepdim=True) - DOUBTFUL_LOGITS
    overlaps = paired_iou(patches.boxes[:, :, None], truth[:, None]) * has_area(truth)[:, None]
    return (~is_alike | (overlaps.amax(dim=2, keepdim=True) > NEAR_IOU)).float()
