# The config that each of the tables' benchmarks runs, by scale.
ovcoco:
  full: mmcdet/ovcoco_r50_c4.yaml
  mini: quick/coco_mini_mmcdet.yaml
  demo: quick/hard_mmcdet.yaml
ovlvis:
  full: mmcdet/ovlvis_centernet2.yaml
  mini: quick/coco_mini_mmcdet.yaml
  demo: quick/hard_centernet2.yaml
