# The config that each of the tables' benchmarks runs, by scale. `after` is what it fine-tunes.
ablation:
  <<: &small
    mini: quick/coco_mini_aligndet.yaml
    demo: quick/hard_aligndet.yaml
  full: aligndet/swin_t_o365_cc3m.yaml
swin_t: {<<: *small, full: aligndet/swin_t.yaml}
r50: {<<: *small, full: aligndet/ovlvis_r50.yaml}
lvis: {<<: *small, full: aligndet/swin_t_finetune_lvis.yaml, after: swin_t}
odinw: {full: finetune/odinw.yaml, after: swin_t}
