# What AlignDet's recipes share. The paper's FILIP text encoder is not public, so this is CLIP's.
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [480, 560, 640, 720, 800]
  MAX_SIZE_TRAIN: 1280
  MIN_SIZE_CAPTIONS: [320]
  MAX_SIZE_CAPTIONS: 320
  SHAPE_GROUPS: [1.52]  # or one panorama would make every canvas 1,280 pixels long
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1280
TEXT:
  ENCODER: clip
  MODEL: timm/vit_base_patch32_clip_224.openai
  PROMPTS: ["{}"]
  MAX_TOKENS: 16
  TRAINABLE: true
MODEL:
  METHOD: AlignDet
  META_ARCHITECTURE: TextATSS
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_timm_fpn_backbone, FREEZE_AT: 0}
  TIMM:
    OUT_FEATURES: [res3, res4, res5]
SOLVER:
  MIXING: alternate
  IMS_PER_BATCH: 128
  CAPTIONS_PER_BATCH: 6144
  # One of the paper's 32 GPUs holds this much. With fewer, each takes several turns per step.
  IMS_PER_MICRO_BATCH: 4
  CAPTIONS_PER_MICRO_BATCH: 192
  OPTIMIZER: AdamW
  BASE_LR: 0.00028
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  EPOCHS: 12
  CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model}
  AMP: {ENABLED: true}
  CHECKPOINT_PERIOD: 1000
