# What `mmcdet train --boxes ...` does by default. The command keeps the stages that the data and
# the device bear, and fits their lengths. The model's own settings come with its weights.
MODEL:
  META_ARCHITECTURE: Owl
  METHOD: OwlTuning
  WEIGHTS: google/owlvit-base-patch32
  KEEP_START: true
  BACKBONE: {CACHE_GB: 12}
  OWL: {TUNE_HEADS: false, TUNED_BLOCKS: 0, FIT_VECTORS: false}
INPUT:
  RANDOM_FLIP: horizontal
  SQUARE: {SCALES: [1, 1]}
DATALOADER:
  NUM_WORKERS: 1
  REPEAT_THRESHOLD: 0
SOLVER:
  FIT_TO_DATA: true
  IMS_PER_BATCH: 4
  CAPTIONS_PER_BATCH: 32
  OPTIMIZER: AdamW
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  AMP: {ENABLED: true}
  CHECKPOINT_PERIOD: 500
  LOG_PERIOD: 50
TEST:
  KEEP_BEST: true
STAGES: [captions, vectors, heads, blocks]
STAGE:
  captions:
    SOLVER: {SOURCES: [captions], MAX_ITER: 200}
    INPUT.RANDOM_FLIP: none
  vectors:  # fitted in memory, so it takes no step
    MODEL.OWL.FIT_VECTORS: true
    SOLVER.MAX_ITER: 0
  heads:
    MODEL.OWL.TUNE_HEADS: true
    SOLVER.MAX_ITER: 400
  blocks:
    MODEL.OWL: {TUNE_HEADS: true, TUNED_BLOCKS: 4}
    MODEL.BACKBONE.CACHE_GB: 0
    INPUT.SQUARE.SCALES: [0.7, 1.5]
    SOLVER: {MAX_ITER: 1000, BASE_LR: 0.0001}
