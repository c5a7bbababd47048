"""Teaching a pretrained OWL: names' vectors always, and its heads and last blocks if asked."""

import logging
from collections.abc import Callable, Iterable

import torch
from detectron2.config import CfgNode
from torch import nn

from mmcdet.data.canvas import Canvas
from mmcdet.methods.base import METHOD_REGISTRY, Method
from mmcdet.methods.boxes import BoxObjective
from mmcdet.methods.owl.words import WordObjective, Words
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.modeling.detectors.owl import Owl
from mmcdet.modeling.detectors.owl_examples import vectors_of_examples
from mmcdet.text.concepts import ConceptVocabulary, concept_of
from mmcdet.text.encoders import TextEncoder
from mmcdet.text.names import normalize_name
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import digest

logger = logging.getLogger(__name__)

WORD_DECAY = 3.0  # towards "object", so that a long run does not fit the pictures by heart
MOST_CONCEPTS = 1000  # a larger vocabulary is sampled for each step
MOST_FITTED_PICTURES, MOST_FITTED_PAIRS = 256, 20_000  # pairs of a picture and a class


@METHOD_REGISTRY.register()
class OwlTuning(Method):
    detector: Owl
    needs_concepts = True

    def __init__(
        self,
        cfg: CfgNode,
        detector: OpenVocabularyDetector,
        text_encoder: TextEncoder,
        concepts: ConceptVocabulary,
    ) -> None:
        if not isinstance(detector, Owl) or cfg.TEXT.TRAINABLE:
            raise UserError("OwlTuning needs MODEL.META_ARCHITECTURE Owl and TEXT.TRAINABLE false.")
        super().__init__(detector, text_encoder, concepts)
        owl, sources = cfg.MODEL.OWL, cfg.SOLVER.SOURCES
        self.asked_names = list(map(str, cfg.CONCEPTS.EXTRA_NAMES))
        self.fits_vectors = owl.FIT_VECTORS and "boxes" in sources
        self.rate_factors = {
            detector.heads.class_head: owl.LR_FACTORS.CLASS_HEAD,
            detector.backbone: owl.LR_FACTORS.BLOCKS,
        }
        self.classes = nn.ParameterList()  # the checkpoint holds them as its vocabulary
        if "boxes" in sources:
            self.classes.append(detector.class_vectors.clone())
            self.rate_factors[self.classes] = owl.LR_FACTORS.VECTORS
            self.objectives["boxes"] = BoxObjective.of(cfg, detector, 1.0, self.classes[0])
        if "captions" in sources:
            asked = set(map(concept_of, self.asked_names))
            words = Words([name in asked for name in concepts.names], detector.any_object)
            self.extras[f"words_{digest(concepts.names)}"] = words  # of no use to other captions
            self.rate_factors[words], self.weight_decays[words] = owl.LR_FACTORS.WORDS, WORD_DECAY
            self.objectives["captions"] = WordObjective(
                detector, words, concepts, owl.NUM_REGIONS, MOST_CONCEPTS
            )

    @torch.no_grad()
    def begin(self, box_pictures: Callable[[int], Iterable[Canvas]]) -> None:
        if self.fits_vectors:
            names, (vectors,) = self.detector.class_names, self.classes
            count = min(MOST_FITTED_PICTURES, MOST_FITTED_PAIRS // len(names) + 1)
            logger.info("Fitting the vectors of %d classes to their boxes.", len(names))
            canvases = box_pictures(count)
            vectors.copy_(vectors_of_examples(self.detector, canvases, names, vectors, True))

    @torch.no_grad()
    def taught_vectors(self) -> dict[str, torch.Tensor]:
        taught: dict[str, torch.Tensor] = {}
        for words in self.extras.values():
            assert isinstance(words, Words)
            rows = words.is_new.nonzero()[:, 0]
            names = [self.concepts.names[row] for row in rows.tolist()]
            taught |= dict(zip(names, words(rows), strict=True))
        for name in self.asked_names:  # captions say "bow", and the class is "bow (weapon)"
            if concept_of(name) in taught:
                taught[normalize_name(name)] = taught[concept_of(name)]
        for vectors in self.classes:
            taught |= dict(zip(self.detector.class_names, vectors.detach(), strict=True))
        return taught
