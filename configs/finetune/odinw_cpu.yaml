# `mmcdet odinw --fine-tune` for the quick recipes' frozen backbones: a quarter of an hour a set on one
# core. Few sizes are used, so that cached features are met again.
INPUT:
  MIN_SIZE_TRAIN: [448, 576]
  MAX_SIZE_TRAIN: 768
  MIN_SIZE_TEST: 576
  MAX_SIZE_TEST: 768
  RESIZE_CROP: {ENABLED: false}
  SHAPE_GROUPS: [1.52]
  PAD_MULTIPLE_TRAIN: 32
  RANDOM_FLIP: horizontal
SOLVER:
  IMS_PER_BATCH: 4
  OPTIMIZER: AdamW
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 20
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  BASE_LR: 0.001
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 1000
  AMP: {ENABLED: true}
  LOG_PERIOD: 50
