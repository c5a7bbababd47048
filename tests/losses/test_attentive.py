"""AlignDet's Eq. 1 to 3, against loops that follow the paper's notation."""

import math

import pytest
import torch
from helpers import assert_same_values_and_gradients, first_of_each
from torch.testing import assert_close

from mmcdet.losses import grounding
from mmcdet.losses.attentive import attentive_mask, pair_scores, text_to_image_loss

NUM_REGIONS, NUM_CONCEPTS = [10, 3, 7, 1], [3, 1, 0, 2]
REGION_MASK, CONCEPT_MASK = first_of_each(NUM_REGIONS, 10), first_of_each(NUM_CONCEPTS, 3)
N, ETA = 4, 0.7
TEXTS = [t for t in range(N) if NUM_CONCEPTS[t]]


@pytest.fixture
def regions():
    return torch.randn(N, 10, 4).double().requires_grad_()


@pytest.fixture
def concepts():
    return torch.randn(N, 3, 4).double().requires_grad_()


def eq1(f_r, f_t, keep):
    fit = [max(concept @ region for concept in f_t) for region in f_r]
    ranked = sorted(range(len(f_r)), key=lambda i: -fit[i])
    return sorted(ranked[: math.ceil(round(keep * len(f_r), 6))])


def eq2(f_r, f_t, keep, tau):
    total = 0
    for concept in f_t:
        w = [concept @ f_r[i] for i in eq1(f_r, f_t, keep)]
        if tau is None:
            total += max(w)
        else:
            total += sum(torch.exp(x / tau) / sum(torch.exp(y / tau) for y in w) * x for x in w)
    return total / len(f_t)


@pytest.mark.parametrize("keep", [0.3, 0.5, 1.0])
def test_mask(regions, concepts, keep):
    similarity = torch.einsum("ird,tsd->itsr", regions, concepts)
    kept = attentive_mask(similarity, CONCEPT_MASK, REGION_MASK, keep)
    for i in range(N):
        for t in TEXTS:
            plain = eq1(regions[i, : NUM_REGIONS[i]], concepts[t, : NUM_CONCEPTS[t]], keep)
            assert kept[i, t].nonzero()[:, 0].tolist() == plain


@pytest.mark.parametrize("chunk_elements", [2**24, 1])
@pytest.mark.parametrize("tau", [0.5, None])
@pytest.mark.parametrize("keep", [0.2, 0.5, 1.0])
def test_loss(regions, concepts, keep, tau, chunk_elements, monkeypatch):
    monkeypatch.setattr(grounding, "CHUNK_ELEMENTS", chunk_elements)

    def score(i, t):
        return eq2(regions[i, : NUM_REGIONS[i]], concepts[t, : NUM_CONCEPTS[t]], keep, tau)

    scores = pair_scores(regions, REGION_MASK, concepts, CONCEPT_MASK, keep, tau)
    assert_close(
        scores[:, TEXTS],
        torch.tensor([[score(i, t).item() for t in TEXTS] for i in range(N)]).double(),
        atol=1e-5,
        rtol=0,
    )
    eq3 = sum(
        -torch.log(
            torch.exp(score(t, t) / ETA) / sum(torch.exp(score(i, t) / ETA) for i in range(N))
        )
        for t in TEXTS
    )
    fast = text_to_image_loss(scores, CONCEPT_MASK.any(dim=1), ETA)
    assert_same_values_and_gradients(fast, eq3 / len(TEXTS), [regions, concepts])
