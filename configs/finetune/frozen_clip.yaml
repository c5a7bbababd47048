# For `mmcdet train --boxes ... --config-file finetune/frozen_clip.yaml`: a small, fast detector
# that has seen no boxes but yours.
_BASE_: ../base/frozen_clip_r50.yaml
SOLVER:
  FIT_TO_DATA: true
