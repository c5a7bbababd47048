# The frozen-CLIP recipe on a few thousand COCO images and two CPU cores.
_BASE_: ../base/frozen_clip_r50.yaml
OUTPUT_DIR: output/coco_mini_clip
DATASETS:
  TRAIN: [ovcoco_train]
  CAPTIONS: [coco_captions_2017_train]
  TEST: [ovcoco_val]
