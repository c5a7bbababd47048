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
MODEL:
  CLIP_NAMING: {ENABLED: false}
SOLVER:
  FIT_TO_DATA: true
