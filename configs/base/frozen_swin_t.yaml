# What makes coco-mini-sized data trainable on a CPU: an ImageNet Swin-T that runs once per picture.
# Every picture has one size and is never flipped, so that its features can be cached.
DATASETS:
  TRAIN: [ovcoco_train]
  CAPTIONS: [coco_captions_2017_train]
  TEST: [ovcoco_val]
  TEST_CAPTIONS: [coco_captions_2017_val]
DATALOADER:
  NUM_WORKERS: 1
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [320]
  MAX_SIZE_TRAIN: 448
  MIN_SIZE_CAPTIONS: [320]
  MAX_SIZE_CAPTIONS: 448
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 448
  RANDOM_FLIP: none
  PAD_MULTIPLE_TRAIN: 64
  PAD_MULTIPLE_TEST: 64
TEXT:
  STATES: static
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_fused_timm_backbone
    FREEZE_AT: 5
    CACHE_GB: 8
  TIMM:
    NAME: swin_tiny_patch4_window7_224.ms_in1k
    OUT_FEATURES: [res4, res5]
    OPTIONS: [strict_img_size, false]
SOLVER:
  AMP: {ENABLED: true}
