# The demo with a small CenterNet2 as its student, masks included:
#   mmcdet demo --config-file quick/demo_centernet2.yaml
_BASE_: demo.yaml
OUTPUT_DIR: output/demo_centernet2
MODEL:
  MASK_ON: true
  BACKBONE: {NAME: build_timm_fpn_backbone}
  FPN: {OUT_CHANNELS: 48, NORM: GN}
  PROPOSAL_GENERATOR: {NAME: CenterNet}
  CENTERNET:
    IN_FEATURES: [p3, p4]
    SIZE_RANGES: [[0, 80], [64, 160]]
    NUM_CONVS: 1
    POST_NMS_TOPK_TRAIN: 16
    POST_NMS_TOPK_TEST: 16
    NMS_THRESH: 0.7
  ROI_HEADS:
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 16
    MULT_PROPOSAL_SCORE: true
  ROI_BOX_HEAD: {NAME: FullyConnectedHead}
  ROI_BOX_CASCADE_HEAD:
    IOUS: [0.6, 0.7, 0.8]
  ROI_MASK_HEAD: {POOLER_RESOLUTION: 7, NUM_CONV: 1, CONV_DIM: 32}
