# MMC-Det on a few thousand COCO images and two CPU cores, with all of the paper's losses.
_BASE_: ../base/frozen_swin_t.yaml
OUTPUT_DIR: output/coco_mini_mmcdet
MODEL:
  FUSION: {CHANNELS: 128, NUM_CONVS: 1}
  ANCHOR_GENERATOR: {SIZES: [[24, 48, 96, 192, 320]], OFFSET: 0.5}
  RPN:
    IN_FEATURES: [fused]
    IOU_THRESHOLDS: [0.3, 0.6]
    PRE_NMS_TOPK_TRAIN: 1000
    PRE_NMS_TOPK_TEST: 2000
    POST_NMS_TOPK_TRAIN: 128
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS:
    IN_FEATURES: [fused, res4, res5]
    BATCH_SIZE_PER_IMAGE: 64
    # A head trained this briefly gives sloppy boxes high scores; the objectness knows better.
    MULT_PROPOSAL_SCORE: true
    SCORE_THRESH_TEST: 0.02
    NMS_THRESH_TEST: 0.45
  ROI_BOX_HEAD: {NAME: LightHead, POOLER_RESOLUTION: 4, FC_DIM: 256, DROPOUT: 0.1}
MMCDET:
  NUM_REGIONS: 24
  GROUNDING_ON: concepts
  # So few captions make a weak teacher. It gets few regions, and distillation gets less weight.
  TEACHER:
    LAYERS: 2
    HEADS: 4
    WIDTH: 128
    FEEDFORWARD: 128
    REGIONS_PER_CONCEPT: 2
    DIVERGENCE_THRESHOLD: 0.9
  WEIGHTS: {DISTILL: 0.04}
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.001
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0.05
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  IMS_PER_BATCH: 8
  CAPTIONS_PER_BATCH: 24
  CHECKPOINT_PERIOD: 200
  LOG_PERIOD: 50
STAGES: [boxes, stage1, stage2]
STAGE:
  boxes:
    SOLVER: {SOURCES: [boxes], MAX_ITER: 1800}
  stage1:
    SOLVER: {SOURCES: [boxes, captions], MAX_ITER: 500}
  stage2:
    SOLVER: {SOURCES: [boxes, captions], MAX_ITER: 200, BASE_LR: 0.0003}
    MMCDET.DISTILL.ENABLED: true
