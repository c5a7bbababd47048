# Table 3's ResNet-50 row, on its baselines' protocol: LVIS without rare boxes, plus CC3M, scored
# by standard AP on val. ATSS has no masks, so this is box AP where the baselines give mask AP.
_BASE_: ../base/aligndet.yaml
OUTPUT_DIR: output/aligndet_ovlvis_r50
DATASETS:
  TRAIN: [ovlvis_train]
  CAPTIONS: [cc3m]
  TEST: [ovlvis_val]
DATALOADER:
  REPEAT_THRESHOLD: 0.001
MODEL:
  BACKBONE: {FREEZE_AT: 2}
  TIMM: {NAME: resnet50.a1_in1k}
SOLVER:
  SOURCES: [boxes, captions]
