# Small heads on CLIP's frozen ResNet-50, whose own naming of each region joins theirs.
_BASE_: ../finetune/own_data.yaml
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [448]
  MAX_SIZE_TRAIN: 448
  MIN_SIZE_CAPTIONS: [448]
  MAX_SIZE_CAPTIONS: 448
  MIN_SIZE_TEST: 448
  MAX_SIZE_TEST: 448
  SHAPE_GROUPS: [1.27]  # or a few square pictures would make every canvas square
  RANDOM_FLIP: none
  PAD_MULTIPLE_TEST: 32
TEXT:
  ENCODER: clip
  MODEL: timm/resnet50_clip.openai
  PROMPTS:
    - a photo of a {}.
    - a photo of the small {}.
    - a cropped photo of a {}.
    - a low resolution photo of a {}.
    - there is a {} in the scene.
MODEL:
  PIXEL_MEAN: [122.77, 116.75, 104.09]
  PIXEL_STD: [68.5, 66.63, 70.32]
  BACKBONE: {NAME: build_fused_timm_backbone, FREEZE_AT: 5, CACHE_GB: 12}
  TIMM: {NAME: resnet50_clip.openai, OUT_FEATURES: [res4, res5]}
  FUSION: {CHANNELS: 128, NUM_CONVS: 2, EXTRA_LEVELS: 2}
  PROPOSAL_GENERATOR: {NAME: CenterNet}
  CENTERNET:
    IN_FEATURES: [fused, fused2, fused4]
    SIZE_RANGES: [[0, 80], [64, 160], [128, 10000000]]
    NUM_CONVS: 1
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 96
    POST_NMS_TOPK_TEST: 200
    NMS_THRESH: 0.7
  ROI_HEADS:
    IN_FEATURES: [fused, res4, res5]
    BATCH_SIZE_PER_IMAGE: 40
    POSITIVE_FRACTION: 0.4
    MULT_PROPOSAL_SCORE: true
    SCORE_THRESH_TEST: 0.005
    NMS_THRESH_TEST: 0.4
  ROI_BOX_HEAD: {NAME: LightHead, POOLER_RESOLUTION: 4, FC_DIM: 256, DROPOUT: 0.1, PREDICT_IOU: true}
  CLIP_NAMING: {ENABLED: true}
MMCDET:
  NUM_REGIONS: 12
  GROUNDING_ON: concepts
  WEIGHTS: {MLM: 0, DIVERGENCE: 0}  # so there is no teacher
