# AlignDet on a few thousand COCO images and two CPU cores. COCO has no grounded phrases.
_BASE_: ../base/frozen_swin_t.yaml
OUTPUT_DIR: output/coco_mini_aligndet
TEXT:
  PROMPTS: ["{}"]
MODEL:
  METHOD: AlignDet
  META_ARCHITECTURE: TextATSS
  FUSION: {CHANNELS: 96, NUM_CONVS: 1, EXTRA_LEVELS: 2}
  ATSS:
    IN_FEATURES: [fused, fused2, fused4]
    NAMING_FEATURES: [res4, res5]
    ANCHOR_SCALE: 4.0
    NUM_CONVS: 1
    SCORE_THRESH_TEST: 0.005
    NMS_THRESH_TEST: 0.5
ALIGNDET:
  CAPTIONS: {CONCEPTS: [nouns]}
  PROPOSALS: {COUNT: 50}
SOLVER:
  SOURCES: [boxes, captions]
  OPTIMIZER: AdamW
  BASE_LR: 0.002
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0.05
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  MIXING: alternate
  IMS_PER_BATCH: 8
  CAPTIONS_PER_BATCH: 24
  EPOCHS: 5
  CHECKPOINT_PERIOD: 500
  LOG_PERIOD: 50
