# The setting of the paper's ablations (Table 1), with the matching of its best row.
_BASE_: swin_t.yaml
OUTPUT_DIR: output/aligndet_swin_t_o365_cc3m
DATASETS:
  CAPTIONS: [cc3m]
  TEST: [lvis_v1_minival_fixed]
ALIGNDET:
  MATCHING: one_to_one
SOLVER:
  SOURCES: [boxes, captions]
