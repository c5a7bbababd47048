# MMC-Det on OV-LVIS, as in the paper's Table II: CenterNet2 R50, CLIP's text encoder, and CC3M.
OUTPUT_DIR: output/ovlvis_centernet2
DATASETS:
  TRAIN: [ovlvis_train]
  CAPTIONS: [cc3m]
  TEST: [ovlvis_val]
DATALOADER:
  REPEAT_THRESHOLD: 0.001
INPUT:
  FORMAT: RGB
  RESIZE_CROP: {ENABLED: true}
TEXT:
  ENCODER: clip
  MODEL: timm/vit_base_patch32_clip_224.openai
CONCEPTS:
  ADD_TEST_NAMES: true  # as Detic does; rare classes would drop out of the vocabulary otherwise
MODEL:
  WEIGHTS: datasets/resnet50_miil_21k.pth  # ImageNet-21k; see datasets/README.md
  MASK_ON: true
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_folded_resnet_fpn_backbone, FREEZE_AT: 0}
  RESNETS: {OUT_FEATURES: [res3, res4, res5], STRIDE_IN_1X1: false}
  PROPOSAL_GENERATOR: {NAME: CenterNet}
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
    SCORE_THRESH_TEST: 0.02
    MULT_PROPOSAL_SCORE: true
  ROI_BOX_HEAD: {NAME: FullyConnectedHead, POOLER_RESOLUTION: 7, FC_DIM: 1024, USE_FED_LOSS: true}
  ROI_BOX_CASCADE_HEAD:
    IOUS: [0.6, 0.7, 0.8]
SOLVER:
  CAPTIONS_PER_BATCH: 128
  OPTIMIZER: AdamW
  BASE_LR: 0.0002
  WEIGHT_DECAY_NORM: 0.0001
  LR_SCHEDULER_NAME: WarmupCosineLR
  CLIP_GRADIENTS: {ENABLED: true}
  AMP: {ENABLED: true}
TEST:
  DETECTIONS_PER_IMAGE: 300
STAGES: [boxes, stage1, stage2]
STAGE:
  boxes:
    SOLVER: {SOURCES: [boxes], IMS_PER_BATCH: 64, WARMUP_ITERS: 10000, WARMUP_FACTOR: 0.0001}
  stage1:
    SOLVER: {SOURCES: [boxes, captions], IMS_PER_BATCH: 32}
    DATALOADER.FILTER_EMPTY_ANNOTATIONS: false
  stage2:
    SOLVER: {SOURCES: [boxes, captions], IMS_PER_BATCH: 32}
    DATALOADER.FILTER_EMPTY_ANNOTATIONS: false
    MMCDET.DISTILL.ENABLED: true
