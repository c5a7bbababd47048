# MMC-Det's config keys, with their defaults.

MMCDET:
  NUM_REGIONS: 128  # proposals per caption image
  CAPTION_TYPE: !choice [full, concepts, single]  # Table IV
  GROUNDING_ON: !choice [words, concepts]  # what Eq. 3 averages over
  IMAGE_LOSS:
    TYPE: !choice [sigmoid, softmax]
    MAX_CONCEPTS: 1000  # a larger vocabulary is sampled per step
  WEIGHTS:  # Table VI. A term at 0 is not computed.
    DETECTION: 1.0
    CAPTION: 0.1
    IMAGE: 0.1
    MLM: 0.1
    DIVERGENCE: 0.1  # 0 gives the vanilla MLM of Tables VI and IX
    DISTILL: 0.1
  TEACHER:
    LAYERS: 6
    HEADS: 8
    WIDTH: 768
    FEEDFORWARD: 768
    DROPOUT: 0.1
    REGIONS_PER_CONCEPT: 10  # K of Eq. 12, Fig. 6
    DIVERGENCE_THRESHOLD: 0.5  # Table VIII
    # Eq. 14. printed: a softmax of one product over the whole width. scaled: the same, with the
    # product divided by the root of a head's width. heads: the mean of the heads' own softmaxes.
    ATTENTION: !choice [scaled, printed, heads]
    ATTENTION_LAYERS: [-1]  # constrained and distilled; from 1, or from the end. Table VII
  DISTILL:
    ENABLED: false  # stage 2 turns it on
    NOISE_REMOVAL: true  # Table V
    DENOMINATOR: !choice [attention, printed]  # the positive pair's score in Eq. 18's denominator
