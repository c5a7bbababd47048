# MMC-Det on OV-COCO, as in the paper's Table I. The model and the solver are those of defaults.yaml:
# Faster R-CNN R50-C4, frozen BERT, and 90,000 steps of SGD in each stage.
OUTPUT_DIR: output/ovcoco_r50_c4
DATASETS:
  TRAIN: [ovcoco_train]
  CAPTIONS: [coco_captions_2017_train]
  TEST: [ovcoco_val]
  TEST_CAPTIONS: [coco_captions_2017_val]
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
SOLVER:
  CAPTIONS_PER_BATCH: 32
  AMP:
    ENABLED: true
STAGES: [boxes, stage1, stage2]
STAGE:
  boxes:  # the "Supervised (Base)" row
    SOLVER.SOURCES: [boxes]
    SOLVER.IMS_PER_BATCH: 16
  stage1:  # Eq. 20
    SOLVER.SOURCES: [boxes, captions]
    SOLVER.IMS_PER_BATCH: 8
  stage2:  # Eq. 21
    SOLVER.SOURCES: [boxes, captions]
    SOLVER.IMS_PER_BATCH: 8
    MMCDET.DISTILL.ENABLED: true
