# The demo's scenes, seen through the first stages of a frozen ImageNet ResNet-18.
DATASETS:
  TRAIN: [demo_boxes]
  CAPTIONS: [demo_captions]
  TEST: [demo_val]
  TEST_CAPTIONS: [demo_val_captions]
DATALOADER:
  NUM_WORKERS: 1
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [128]
  MIN_SIZE_CAPTIONS: [128]
  MIN_SIZE_TEST: 128
  RANDOM_FLIP: none
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_fused_timm_backbone
    FREEZE_AT: 5
    CACHE_GB: 1
  TIMM:
    NAME: resnet18.a1_in1k
    OUT_FEATURES: [res3, res4]
SOLVER:
  OPTIMIZER: AdamW
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 20
  WEIGHT_DECAY: 0.05
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  AMP: {ENABLED: true}
  LOG_PERIOD: 25
TEST:
  IMS_PER_BATCH: 16
