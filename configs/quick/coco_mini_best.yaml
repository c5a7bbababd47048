# Our best with no novel box and no pretrained detector, on a few thousand COCO images and two cores.
# Its settings were chosen on held-out training images.
_BASE_: ../base/frozen_dinov2.yaml
OUTPUT_DIR: output/coco_mini_best
DATASETS:
  TRAIN: [ovcoco_train]
  CAPTIONS: [coco_captions_2017_train]
  TEST: [ovcoco_val]
LABELLING:
  THRESHOLD: 0.5
STAGES: [boxes, captions, labels]
STAGE:
  boxes:
    SOLVER.MAX_ITER: 1300
  captions:
    SOLVER.MAX_ITER: 320
  labels:  # the model draws boxes of what the captions name, and learns from them
    DATASETS.UNLABELLED: [coco_captions_2017_train]
    SOLVER: {SOURCES: [boxes], MAX_ITER: 900}
