# demo_aligndet.yaml on the hard scenes. `mmcdet reproduce --scale demo` runs it.
_BASE_: demo_aligndet.yaml
OUTPUT_DIR: output/hard_aligndet
DATASETS:
  TRAIN: [hard_boxes]
  GROUNDING: [hard_grounding]
  CAPTIONS: [hard_captions]
  TEST: [hard_val]
  TEST_CAPTIONS: [hard_val_captions]
