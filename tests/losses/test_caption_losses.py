"""MMC-Det's equations, each against a loop that follows the paper's notation."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_values_and_gradients, first_of_each, unit_vectors
from torch.testing import assert_close

from mmcdet.losses import grounding
from mmcdet.losses.distillation import attention_scores, distillation_loss
from mmcdet.losses.divergence import divergence_loss, prefilter
from mmcdet.losses.grounding import (
    grounding_loss,
    image_loss,
    masked_mean,
    masked_softmax,
    word_scores,
)

SCALE = 7.0
NUM_REGIONS, NUM_WORDS = [6, 3, 5, 4], [3, 1, 2, 3]
REGION_MASK, WORD_MASK = first_of_each(NUM_REGIONS, 6), first_of_each(NUM_WORDS, 3)
B = len(NUM_REGIONS)


@pytest.fixture
def regions():
    return unit_vectors(B, 6, 5)


@pytest.fixture
def words():
    return unit_vectors(B, 3, 5)


def eq3(words, regions):
    total = 0
    for w in words:
        denominator = sum(torch.exp(SCALE * w @ r) for r in regions)
        for r in regions:
            a = torch.exp(SCALE * w @ r) / denominator  # Eq. 4
            total = total + a * SCALE * (w @ r)
    return total / len(words)


def eq7(score, captions, numerator=None):
    """score(text, image). Images whose caption is not in `captions` remain as negatives."""
    losses = []
    for i in captions:
        top = torch.exp(numerator(i) if numerator else score(i, i))
        eq5 = -torch.log(top / sum(torch.exp(score(t, i)) for t in captions))
        eq6 = -torch.log(top / sum(torch.exp(score(i, j)) for j in range(B)))
        losses.append(eq5 + eq6)
    return sum(losses) / len(losses)


def caption_loss(regions, region_mask, words, word_mask):
    scores = masked_mean(word_scores(regions, region_mask, words, SCALE), word_mask)
    return grounding_loss(scores, word_mask.any(dim=1))


@pytest.mark.parametrize("chunk_elements", [2**25, 1])
@pytest.mark.parametrize("num_words", [NUM_WORDS, [3, 0, 2, 1]])
def test_grounding_loss(regions, words, num_words, chunk_elements, monkeypatch):
    monkeypatch.setattr(grounding, "CHUNK_ELEMENTS", chunk_elements)
    plain = eq7(
        lambda t, i: eq3(words[t, : num_words[t]], regions[i, : NUM_REGIONS[i]]),
        [t for t in range(B) if num_words[t]],
    )
    fast = caption_loss(regions, REGION_MASK, words, first_of_each(num_words, 3))
    assert_same_values_and_gradients(fast, plain, [regions, words])


def test_more_padding_changes_nothing(regions, words):
    padded = caption_loss(
        torch.cat([regions, 9 * torch.randn(B, 4, 5)], dim=1),
        first_of_each(NUM_REGIONS, 10),
        torch.cat([words, 9 * torch.randn(B, 2, 5)], dim=1),
        first_of_each(NUM_WORDS, 5),
    )
    plain = caption_loss(regions, REGION_MASK, words, WORD_MASK)
    assert_same_values_and_gradients(padded, plain, [regions, words])


def test_nothing_to_ground_gives_zero_with_finite_gradients(regions, words):
    loss = caption_loss(regions, torch.zeros_like(REGION_MASK), words, torch.zeros_like(WORD_MASK))
    loss.backward()
    assert loss == 0
    assert (regions.grad == 0).all()


@pytest.mark.parametrize("use_sigmoid", [True, False])
def test_image_loss(use_sigmoid):
    logits = torch.randn(B, 9).double().requires_grad_()
    concepts = torch.stack([torch.randperm(9)[:3] for _ in range(B)])

    def cross_entropy(row, concept):
        if not use_sigmoid:
            return F.cross_entropy(row, concept)
        return F.binary_cross_entropy_with_logits(
            row, F.one_hot(concept, 9).double(), reduction="sum"
        )

    eq8 = [
        sum(cross_entropy(logits[i], c) for c in concepts[i, :n]) / n
        for i, n in enumerate(NUM_WORDS)
    ]
    fast = image_loss(logits, concepts, WORD_MASK, use_sigmoid)
    assert_same_values_and_gradients(fast, torch.stack(eq8), [logits])


@pytest.mark.parametrize("k", [1, 2, 4, 128])
def test_prefilter(regions, words, k):
    similarity = words @ regions.mT
    expected = torch.zeros(B, 3, 6, dtype=torch.bool)
    for i, n in enumerate(NUM_REGIONS):
        for c in range(NUM_WORDS[i]):
            kth_highest = sorted(similarity[i, c, :n], reverse=True)[:k][-1]
            for j in range(n):
                expected[i, c, j] = similarity[i, c, j] >= kth_highest  # Eq. 12
    assert torch.equal(prefilter(similarity, WORD_MASK, REGION_MASK, k), expected)


def test_divergence_loss(regions, words):
    preserved = prefilter(words @ regions.mT, WORD_MASK, REGION_MASK, 2)
    logits = torch.randn(B, 3, 6).double().requires_grad_()
    attention = masked_softmax(logits, preserved.any(dim=1, keepdim=True))
    alpha, eq15 = 0.9, []
    for a, p, n in zip(attention, preserved, NUM_WORDS, strict=True):
        total = sum(
            a[i, k] - a[j, k] for i in range(n) for j in range(n) for k in range(6) if p[i, k]
        )
        eq15.append((alpha - total / n).clamp(min=0) * (n > 1))
    fast = divergence_loss(attention, preserved, WORD_MASK, alpha)
    assert_same_values_and_gradients(fast, torch.stack(eq15), [logits])


def test_divergence_separates_two_concepts():
    """Fig. 4: two regions are the girl's, two the umbrella's, and the middle one is shared."""
    preserved = torch.tensor([[[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]]).bool()
    logits = torch.tensor([0.0, 0, 2, 0, 0]).repeat(1, 2, 1).requires_grad_()
    optimizer = torch.optim.SGD([logits], lr=1.0)
    for _ in range(200):
        optimizer.zero_grad()
        divergence_loss(logits.softmax(2), preserved, torch.ones(1, 2).bool(), 0.9).backward()
        optimizer.step()
    girl, umbrella = logits.softmax(2)[0]
    assert girl[:2].sum() > 0.85
    assert umbrella[3:].sum() > 0.85


@pytest.mark.parametrize("as_printed", [False, True])
@pytest.mark.parametrize(
    "kept_rows", [[[0, 1, 2], [0], [0, 1], [0, 1, 2]], [[0, 2], [], [1], [1, 2]]]
)
def test_distillation_loss(regions, words, kept_rows, as_printed):
    attention = masked_softmax(torch.randn(B, 3, 6).double(), REGION_MASK[:, None]).requires_grad_()
    kept = torch.tensor([[c in row for c in range(3)] for row in kept_rows])

    def eq17(i):
        terms = [
            attention[i, c, j].detach() * SCALE * (words[i, c] @ regions[i, j])
            for c in kept_rows[i]
            for j in range(NUM_REGIONS[i])
        ]
        return sum(terms) / len(kept_rows[i])

    def denominator_score(t, i):
        if t == i and not as_printed:
            return eq17(i)
        return eq3(words[t, kept_rows[t]], regions[i, : NUM_REGIONS[i]])

    eq19 = eq7(denominator_score, [t for t in range(B) if kept_rows[t]], numerator=eq17)
    fast = distillation_loss(
        word_scores(regions, REGION_MASK, words, SCALE),
        attention_scores(SCALE * words @ regions.mT, attention),
        kept,
        as_printed,
    )
    assert_same_values_and_gradients(fast, eq19, [regions, words])
    (to_teacher,) = torch.autograd.grad(fast, attention, materialize_grads=True)
    assert_close(to_teacher, torch.zeros_like(attention))
