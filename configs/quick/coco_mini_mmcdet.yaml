# MMC-Det on a few thousand COCO images and two CPU cores, with all of the paper's losses. No CLIP
# takes part, so all that it knows of the novel classes comes from the captions.
_BASE_: ../base/frozen_dinov2.yaml
OUTPUT_DIR: output/coco_mini_mmcdet
DATASETS:
  TRAIN: [ovcoco_train]
  CAPTIONS: [coco_captions_2017_train]
  TEST: [ovcoco_val]
  TEST_CAPTIONS: [coco_captions_2017_val]
TEXT: {ENCODER: bert, MODEL: google-bert/bert-base-uncased, STATES: static, PROMPTS: ["a {}"]}
MODEL:
  FUSION: {NUM_CONVS: 1}
  CLIP_NAMING: {ENABLED: false}
MMCDET:
  NUM_REGIONS: 24
  # So few captions make a weak teacher. It gets few regions, and distillation gets less weight.
  TEACHER:
    LAYERS: 2
    HEADS: 4
    WIDTH: 128
    FEEDFORWARD: 128
    REGIONS_PER_CONCEPT: 2
    DIVERGENCE_THRESHOLD: 0.9
  WEIGHTS: {MLM: 0.1, DIVERGENCE: 0.1, DISTILL: 0.04}
STAGES: [boxes, stage1, stage2]
STAGE:
  boxes:
    SOLVER: {SOURCES: [boxes], MAX_ITER: 900}
  stage1:
    SOLVER: {SOURCES: [boxes, captions], MAX_ITER: 350, IMS_PER_BATCH: 4, CAPTIONS_PER_BATCH: 20}
  stage2:
    SOLVER: {SOURCES: [boxes, captions], MAX_ITER: 150, IMS_PER_BATCH: 4, CAPTIONS_PER_BATCH: 20}
    SOLVER.BASE_LR: 0.0003
    MMCDET.DISTILL.ENABLED: true
