# The config keys that AlignDet adds, with their defaults.

MODEL:
  ATSS:
    IN_FEATURES: [p3, p4, p5, p6, p7]
    NAMING_FEATURES: []  # backbone maps that join the class tower's output; the paper has none
    ANCHOR_SCALE: 8.0  # an anchor's side, in strides
    CANDIDATES_PER_LEVEL: 9
    NUM_CONVS: 4  # in each tower
    PRIOR_PROB: 0.01
    FOCAL_LOSS_ALPHA: 0.25
    FOCAL_LOSS_GAMMA: 2.0
    SCORE_THRESH_TEST: 0.05  # on the class probability
    TOPK_CANDIDATES_TEST: 1000  # per level
    NMS_THRESH_TEST: 0.6

ALIGNDET:
  WEIGHTS:
    GIOU: 2.0  # alpha
    CENTERNESS: 0.8  # beta
    CONTRASTIVE: 0.2  # lambda, Table 1d. At 0 the captions are not used.
    PROPOSAL: 1.0  # the learned proposal score's own loss
  DETECTION:
    NUM_CONCEPTS: 150  # per image: those present, and negatives
    NEAREST_SHARE: 0.5  # of the negatives, those nearest in text space; the rest are random.
    # Where the data says which classes are absent, as LVIS does, those take the nearest ones' place.
  GROUNDING:
    NUM_CONCEPTS: 100
  CAPTIONS:
    CONCEPTS: [caption, phrases]  # any of: caption, phrases ("a red bus"), nouns ("bus")
    MAX_CONCEPTS: 8
  PROPOSALS:
    # Table 1a. objectness is o_k as printed, in which the text cannot change the ranking.
    SCORE: !choice [objectness, objectness_by_text, class, iou, centerness, similarity]
    BIAS: 0.0  # b of o_k
    COUNT: 100  # k, Table 1c
    NMS_THRESH: 1.0  # 1: no NMS
  MATCHING: !choice [one_to_many, one_to_one, bbox]  # Table 1b
  KEEP_SHARE: 0.5  # of the regions, by Eq. 1; 1 turns attentive masking off
  ASSOCIATION_TEMPERATURE: 0.5  # tau of Eq. 2
  CONTRAST_TEMPERATURE: 0.5  # eta, Table 1e
