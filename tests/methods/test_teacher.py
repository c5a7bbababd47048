import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_values_and_gradients, first_of_each
from torch import nn
from torch.testing import assert_close

from mmcdet.data.samples import SampleText
from mmcdet.engine.feed import announce
from mmcdet.losses.divergence import divergence_loss
from mmcdet.methods.captions import CaptionBatch, read_caption
from mmcdet.methods.mmc.masked_concepts import ask_teacher
from mmcdet.methods.mmc.teacher import FusionTeacher
from mmcdet.modeling.regions import Regions
from mmcdet.text.concepts import Concept, ConceptVocabulary, Mention
from mmcdet.text.encoders import BertEncoder, ClipEncoder

VOCABULARY = ConceptVocabulary(["heart", "hot dog", "moon", "ring", "star"], ["hot dog"])
CAPTIONS = ["a star under a ring", "zzz", "a moon", "a heart beside a hot dog above a star"]
NUM_REGIONS, K, SCALE = [6, 5, 2, 7], 3, 5.0


def text_of(caption, seed=0):
    """With each name's first occurrence as the parser's find."""
    starts = sorted((caption.find(name), name) for name in VOCABULARY.names if name in caption)
    concepts = [Concept(name, start, start + len(name)) for start, name in starts]
    mentions = tuple(Mention(c.start, c.end, (c,)) for c in concepts)
    return SampleText(seed, caption=caption, mentions=mentions)


def batch_of(captions, encoder):
    read = [read_caption(text_of(caption), VOCABULARY) for caption in captions]
    return CaptionBatch.build(read, VOCABULARY, encoder.encode_names(VOCABULARY.names))


def random_regions(counts):
    shape = (len(counts), max(counts))
    vectors = F.normalize(torch.randn(*shape, 24), dim=-1).requires_grad_()
    return Regions(vectors, torch.rand(*shape, 4), first_of_each(counts, shape[1]), vectors[:, 0])


@pytest.fixture
def bert(tiny_bert):
    return BertEncoder(tiny_bert, "contextual", ["a {}"], 32).requires_grad_(False).eval()


def test_bert_takes_no_code_from_the_hub(bert):
    assert not bert.network.use_kernels


@pytest.fixture
def teacher():
    teacher = FusionTeacher(
        text_width=24,
        max_tokens=32,
        width=16,
        layers=3,
        heads=4,
        feedforward=20,
        dropout=0.0,
        attention="scaled",
        attention_layers=[2, -1],
        scale=SCALE,
    )
    for weight in teacher.parameters():  # BERT's small init would leave the attention uniform
        weight.data += 0.2 * torch.randn_like(weight)
    return teacher


def stock_layer(layer):
    stock = nn.TransformerEncoderLayer(16, 4, 20, 0.0, "gelu", 1e-12, batch_first=True)
    stock.self_attn.in_proj_weight.data = torch.cat(
        [layer.query.weight, layer.key_value.weight]
    ).data
    stock.self_attn.in_proj_bias.data = torch.cat([layer.query.bias, layer.key_value.bias]).data
    stock.self_attn.out_proj = layer.output
    stock.linear1, _, stock.linear2 = layer.feedforward
    stock.norm1, stock.norm2 = layer.attention_norm, layer.feedforward_norm
    return stock


def equation_14(reading, attend, mask, regions):
    if reading == "heads":
        return attend(mask[None], regions, regions)[1][0]
    weights, biases = attend.in_proj_weight.chunk(3), attend.in_proj_bias.chunk(3)
    products = F.linear(regions, weights[1], biases[1]) @ F.linear(mask, weights[0], biases[0])
    return (products / (attend.head_dim**0.5 if reading == "scaled" else 1)).softmax(dim=0)


def one_copy_at_a_time(teacher, encoder, regions, captions):
    """Eq. 11 to 14 and Eq. 16's cross-entropy, with PyTorch's own transformer and no padding."""
    losses = torch.zeros(captions.concept_ids.shape)
    attention = torch.zeros(*losses.shape, 2, regions.mask.shape[1])
    for i, caption in enumerate(captions.captions):
        vectors = regions.vectors[i, : NUM_REGIONS[i]]
        ids = [VOCABULARY.index[name] for name in caption.concepts]
        ranked = [(vectors @ captions.vocabulary[c]).argsort(descending=True) for c in ids]
        union = sorted({j for order in ranked for j in order[:K].tolist()})
        for c, name in enumerate(caption.concepts):
            before, after = map(encoder.tokenize, caption.text.split(name))
            text = encoder.encode([(*before, encoder.mask_id, *after)]).states[0]
            text = teacher.text_norm(
                teacher.text_input(text) + teacher.positions.weight[: len(text)]
            )
            visual = teacher.region_input(vectors[union]) + teacher.box_input(
                regions.boxes[i, union]
            )
            states, mask_at = torch.cat([text, teacher.region_norm(visual)]), len(before) + 1
            for depth, layer in enumerate(map(stock_layer, teacher.layers)):
                if depth > 0:
                    keys = states[len(text) :]
                    attention[i, c, depth - 1, union] = equation_14(
                        teacher.attention, layer.self_attn, states[mask_at], keys
                    )
                states = layer(states)
            guess = teacher.classifier.linear(teacher.head(states[mask_at]))
            logits = SCALE * F.cosine_similarity(guess, captions.vocabulary)
            losses[i, c] = F.cross_entropy(logits, torch.tensor(ids[c]))
    return losses, attention


@pytest.mark.parametrize("reading", ["scaled", "printed", "heads"])
def test_batched_teacher_equals_a_loop_over_copies(teacher, bert, reading):
    teacher.attention = reading
    regions, captions = random_regions(NUM_REGIONS), batch_of(CAPTIONS, bert)
    answers = ask_teacher(teacher, bert, regions, captions, K)
    losses, attention = one_copy_at_a_time(teacher, bert, regions, captions)
    inputs = [regions.vectors, teacher.box_input.weight, teacher.layers[0].output.weight]
    assert_same_values_and_gradients(answers.cross_entropy, losses, inputs, atol=1e-4, rtol=1e-4)
    assert_same_values_and_gradients(answers.attention, attention, inputs, atol=1e-4, rtol=1e-4)


def test_a_caption_gets_the_same_answers_alone_and_padded(teacher, bert):
    regions = random_regions(NUM_REGIONS)
    padded = ask_teacher(teacher, bert, regions, batch_of(CAPTIONS, bert), K)
    own = Regions(*(tensor[2:3, :2] for tensor in vars(regions).values()))
    alone = ask_teacher(teacher, bert, own, batch_of(CAPTIONS[2:3], bert), K)
    assert_close(padded.cross_entropy[2:3, :1], alone.cross_entropy)
    assert_close(padded.attention[2:3, :1, :, :2], alone.attention)
    assert padded.attention[2, :, :, 2:].abs().sum() == 0


def test_training_on_divergence_moves_the_teachers_attention_apart(teacher, bert):
    regions, captions = random_regions([8]), batch_of(CAPTIONS[:1], bert)
    captions.vocabulary = F.normalize(torch.randn(5, 24), dim=-1)
    optimizer, overlaps = torch.optim.Adam(teacher.parameters(), 0.003), []
    for _ in range(60):
        answers = ask_teacher(teacher, bert, regions, captions, 2)
        attention = answers.attention[:, :, -1]
        overlaps.append(attention[0].amin(dim=0).sum().item())
        optimizer.zero_grad()
        divergence_loss(attention, answers.preserved, captions.concept_mask, 0.9).backward()
        optimizer.step()
    assert overlaps[0] > 0.7
    assert overlaps[-1] < 0.15


@pytest.mark.parametrize("kind", ["bert", "clip"])
@pytest.mark.parametrize("template", ["a {} under a ring", "a {0} and two more {0}s by a ring"])
def test_the_masked_word_cannot_reach_the_teacher(kind, template, bert, tiny_clip):
    encoder = bert if kind == "bert" else ClipEncoder(tiny_clip, ["a {}"], 32).eval()
    (star, star_at), (hot_dog, hot_dog_at) = (
        batch_of([template.format(name)], encoder).masked_copies(encoder)
        for name in ("star", "hot dog")
    )
    length = star.lengths[0]
    assert (length, star_at[0]) == (hot_dog.lengths[0], hot_dog_at[0])
    assert_close(star.states[0, :length], hot_dog.states[0, :length])
    # The copies that mask the ring do show the word.
    assert not torch.allclose(star.states[1, :length], hot_dog.states[1, :length], atol=1e-3)


def test_mixed_states_are_static_for_names_and_contextual_for_the_teacher(bert, tiny_bert):
    mixed, static = (
        BertEncoder(tiny_bert, kind, ["a {}"], 32).eval() for kind in ("mixed", "static")
    )
    assert_close(mixed.encode_names(["star", "hot dog"]), static.encode_names(["star", "hot dog"]))
    assert_close(mixed.encode_captions(CAPTIONS).states, static.encode_captions(CAPTIONS).states)
    ours, contextual = (batch_of(CAPTIONS, e).masked_copies(e)[0].states for e in (mixed, bert))
    assert_close(ours, contextual)


def test_a_long_caption_keeps_its_mask(bert):
    caption = "a " * 300 + "star" + " a" * 300
    ids, position = bert.mask(caption, [(600, 604)])
    assert len(ids) == 30
    assert ids[position - 1] == bert.mask_id


def test_table_iv_caption_types():
    text = text_of("a heart beside a hot dog")
    assert read_caption(text, VOCABULARY, "concepts").text == "heart, hot dog"
    singles = {
        read_caption(text_of(text.caption, seed), VOCABULARY, "single").text for seed in range(20)
    }
    assert singles == {"heart", "hot dog"}


def test_distillation_sends_no_gradient_to_the_teacher(tiny_trainer):
    off = {f"MMCDET__WEIGHTS__{name}": 0 for name in ("CAPTION", "IMAGE", "MLM", "DIVERGENCE")}
    trainer = tiny_trainer(
        SOLVER__SOURCES=["captions"], MMCDET__DISTILL__NOISE_REMOVAL=False, **off
    )
    assert trainer.compute_gradients(announce(trainer.steps[0])).read()["loss_distill"] > 0
    assert all((weight.grad == 0).all() for weight in trainer.method.extras.parameters())
    assert trainer.method.detector.roi_heads.stages[0].classifier.linear.weight.grad.any()


def test_the_teachers_loss_reaches_the_region_features(tiny_trainer):
    off = {f"MMCDET__WEIGHTS__{name}": 0 for name in ("CAPTION", "IMAGE", "DISTILL")}
    trainer = tiny_trainer(SOLVER__SOURCES=["captions"], **off)
    trainer.compute_gradients(announce(trainer.steps[0])).read()
    assert trainer.method.detector.roi_heads.stages[0].classifier.linear.weight.grad.any()
