# The config that each of the tables' benchmarks runs, by scale.
ovcoco:
  full: mmcdet/ovcoco_r50_c4.yaml
  mini: quick/coco_mini_mmcdet.yaml
  demo: quick/demo.yaml
ovlvis:
  full: mmcdet/ovlvis_centernet2.yaml
  mini: quick/coco_mini_mmcdet.yaml
  demo: quick/demo_centernet2.yaml
