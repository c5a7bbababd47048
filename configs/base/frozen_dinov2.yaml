# The frozen-CLIP recipe's heads on DINOv2, which sees objects far better. CLIP only names them.
_BASE_: frozen_clip_r50.yaml
INPUT:
  MIN_SIZE_TRAIN: [392]
  MAX_SIZE_TRAIN: 392
  MIN_SIZE_CAPTIONS: [392]
  MAX_SIZE_CAPTIONS: 392
  MIN_SIZE_TEST: 392
  MAX_SIZE_TEST: 392
  PAD_MULTIPLE_TRAIN: 14
  PAD_MULTIPLE_TEST: 14
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_fused_vit_backbone}
  TIMM: {NAME: vit_small_patch14_reg4_dinov2.lvd142m, VIT_BLOCKS: [6, 9, 12]}
  ROI_HEADS: {IN_FEATURES: [fused, block9, block12]}
  CLIP_NAMING: {TIMM: {NAME: resnet50_clip.openai}, ZOOM: 1.14, OTHER_WEIGHT: 0.5}
