# `mmcdet demo`: all of MMC-Det, with a small student and a small teacher.
_BASE_: ../base/demo_scenes.yaml
OUTPUT_DIR: output/demo
TEXT:
  # BERT's last states put all shape names so close that an untrained one often fires by luck.
  STATES: mixed
  CACHE: true
MODEL:
  FUSION: {CHANNELS: 48, NUM_CONVS: 1}
  ANCHOR_GENERATOR: {SIZES: [[40]], ASPECT_RATIOS: [[1.0]], OFFSET: 0.5}
  RPN:
    IN_FEATURES: [fused]
    IOU_THRESHOLDS: [0.3, 0.55]
    BATCH_SIZE_PER_IMAGE: 64
    POST_NMS_TOPK_TRAIN: 24
    POST_NMS_TOPK_TEST: 16
    NMS_THRESH: 0.5
  ROI_HEADS:
    IN_FEATURES: [fused, res4]
    BATCH_SIZE_PER_IMAGE: 24
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD: {NAME: LightHead, POOLER_RESOLUTION: 4, FC_DIM: 128}
MMCDET:
  NUM_REGIONS: 8
  TEACHER: {LAYERS: 2, HEADS: 4, WIDTH: 96, FEEDFORWARD: 96, DROPOUT: 0.0, REGIONS_PER_CONCEPT: 3}
SOLVER:
  BASE_LR: 0.002
  CAPTIONS_PER_BATCH: 24
STAGES: [boxes, stage1, stage2]
STAGE:
  boxes:
    SOLVER: {SOURCES: [boxes], IMS_PER_BATCH: 8, MAX_ITER: 250}
  stage1:
    SOLVER: {SOURCES: [boxes, captions], IMS_PER_BATCH: 4, MAX_ITER: 400}
  stage2:
    SOLVER: {SOURCES: [boxes, captions], IMS_PER_BATCH: 4, MAX_ITER: 200, BASE_LR: 0.001}
    MMCDET.DISTILL.ENABLED: true
    # Near the paper's 10 of 128. Given more, the teacher often looks at a part of the shape.
    MMCDET.TEACHER.REGIONS_PER_CONCEPT: 1
