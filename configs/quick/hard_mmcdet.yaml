# demo.yaml on the hard scenes. `mmcdet reproduce --scale demo` runs it.
_BASE_: demo.yaml
OUTPUT_DIR: output/hard_mmcdet
DATASETS:
  TRAIN: [hard_boxes]
  CAPTIONS: [hard_captions]
  TEST: [hard_val]
  TEST_CAPTIONS: [hard_val_captions]
STAGE.stage2.MMCDET.TEACHER.REGIONS_PER_CONCEPT: 3  # so that the teacher has a choice to make
