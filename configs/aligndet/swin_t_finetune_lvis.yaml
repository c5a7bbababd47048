# Table 2b: swin_t.yaml's model, fine-tuned on all of LVIS, and scored by Fixed AP on minival.
_BASE_: swin_t.yaml
OUTPUT_DIR: output/aligndet_swin_t_finetune_lvis
DATASETS:
  TRAIN: [lvis_v1_train]
  TEST: [lvis_v1_minival_fixed]
DATALOADER:
  REPEAT_THRESHOLD: 0.001
MODEL:
  WEIGHTS: output/aligndet_swin_t/model_final.pth
SOLVER:
  SOURCES: [boxes]
  IMS_PER_BATCH: 64
  BASE_LR: 0.00004
  EPOCHS: 24
