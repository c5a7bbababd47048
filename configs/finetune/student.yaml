# What `mmcdet train --images ... --classes ...` teaches: a small, fast detector. It has no CLIP to
# name regions, so it finds only the classes that it is taught.
_BASE_: ../base/frozen_dinov2.yaml
INPUT:
  MIN_SIZE_TRAIN: [336]
  MAX_SIZE_TRAIN: 336
  MIN_SIZE_CAPTIONS: [336]
  MAX_SIZE_CAPTIONS: 336
  MIN_SIZE_TEST: 336
  MAX_SIZE_TEST: 336
LABELLING:
  SOFT: true
MODEL:
  FUSION: {FINER_LEVEL: true}
  CENTERNET:
    IN_FEATURES: [fused_fine, fused, fused2, fused4]
    SIZE_RANGES: [[0, 32], [24, 80], [64, 160], [128, 10000000]]
  ROI_HEADS: {IN_FEATURES: [fused_fine, block9, block12]}
  CLIP_NAMING: {ENABLED: false}
SOLVER:
  BASE_LR: 0.002
  FIT_TO_DATA: true
