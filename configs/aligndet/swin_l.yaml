# AlignDet with Swin-L. The paper gives its batch sizes, and no scores.
_BASE_: swin_t.yaml
OUTPUT_DIR: output/aligndet_swin_l
MODEL:
  TIMM:
    NAME: swin_large_patch4_window12_384.ms_in22k
    OPTIONS: [strict_img_size, false, always_partition, true, drop_path_rate, 0.4]
SOLVER:
  IMS_PER_BATCH: 256
  CAPTIONS_PER_MICRO_BATCH: 96
  BASE_LR: 0.0004
