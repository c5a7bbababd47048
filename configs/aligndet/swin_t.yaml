# AlignDet with Swin-T on all of the paper's data. Scored zero-shot, by Fixed AP on LVIS minival
# (as Tables 1 and 2 are) and on LVIS val (as Table 3 is).
_BASE_: ../base/aligndet.yaml
OUTPUT_DIR: output/aligndet_swin_t
DATASETS:
  TRAIN: [objects365_v2_train_660k]
  GROUNDING: [goldg_flickr, goldg_gqa]
  CAPTIONS: [cc3m, cc12m]
  TEST: [lvis_v1_minival_fixed, lvis_v1_val_fixed]
MODEL:
  TIMM:
    NAME: swin_tiny_patch4_window7_224.ms_in1k
    # timm would not shift the last stage's windows, which fill a 224-pixel picture.
    OPTIONS: [strict_img_size, false, always_partition, true, drop_path_rate, 0.2]
  FPN: {NORM: GN}  # timm gives Swin's stages without a final norm
SOLVER:
  SOURCES: [boxes, grounding, captions]
