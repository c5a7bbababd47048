# The solver of `mmcdet train --boxes ... --weights W`, for any model but OWL. It is laid over the
# checkpoint's own settings. The command fits the batch and the step counts to the data, and gives a
# model whose backbone is not frozen a tenth of the rate.
DATALOADER:
  NUM_WORKERS: 1
  REPEAT_THRESHOLD: 0
SOLVER:
  IMS_PER_BATCH: 8
  CAPTIONS_PER_BATCH: 24
  OPTIMIZER: AdamW
  BASE_LR: 0.0012
  TEXT_LR_FACTOR: 0
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  AMP: {ENABLED: true}
  CHECKPOINT_PERIOD: 500
  LOG_PERIOD: 50
STAGES: [boxes, captions]
STAGE:
  boxes:
    SOLVER: {SOURCES: [boxes], MAX_ITER: 2080}
  captions:
    SOLVER: {SOURCES: [boxes, captions], MAX_ITER: 420}
