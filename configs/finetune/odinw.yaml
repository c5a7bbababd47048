# `mmcdet odinw --fine-tune`. These keys are laid over the checkpoint's own model settings.
# Each stage is scored on the validation split, and the best one is tested.
INPUT:
  MIN_SIZE_TRAIN: [480, 560, 640, 720, 800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  RESIZE_CROP: {ENABLED: false}
  SHAPE_GROUPS: [1.52]
  PAD_MULTIPLE_TRAIN: 32
  RANDOM_FLIP: horizontal
DATALOADER:
  REPEAT_THRESHOLD: 0
SOLVER:
  IMS_PER_BATCH: 4
  OPTIMIZER: AdamW
  BASE_LR: 0.0001
  WEIGHT_DECAY: 0.05
  STEPS: []
  WARMUP_ITERS: 20
  EPOCHS: 4
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  AMP: {ENABLED: true}
STAGES: [round1, round2, round3, round4, slower, slowest]
STAGE:
  slower:
    SOLVER.BASE_LR: 0.00001
  slowest:
    SOLVER: {BASE_LR: 0.000001, EPOCHS: 2}
