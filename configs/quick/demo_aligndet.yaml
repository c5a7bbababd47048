# AlignDet on the demo's scenes, from boxes, grounded phrases and captions:
#   mmcdet demo --config-file quick/demo_aligndet.yaml
_BASE_: ../base/demo_scenes.yaml
OUTPUT_DIR: output/demo_aligndet
DATASETS:
  GROUNDING: [demo_grounding]
TEXT:
  PROMPTS: ["{}"]
  STATES: static
MODEL:
  METHOD: AlignDet
  META_ARCHITECTURE: TextATSS
  BACKBONE: {NAME: build_timm_fpn_backbone}
  FPN: {OUT_CHANNELS: 64, NORM: GN}
  ATSS:
    IN_FEATURES: [p3, p4]
    ANCHOR_SCALE: 5.0
    NUM_CONVS: 1
ALIGNDET:
  CAPTIONS: {CONCEPTS: [phrases, nouns]}
  PROPOSALS: {COUNT: 30}
SOLVER:
  SOURCES: [boxes, grounding, captions]
  MIXING: alternate
  BASE_LR: 0.002
  IMS_PER_BATCH: 12
  CAPTIONS_PER_BATCH: 24
  EPOCHS: 10
