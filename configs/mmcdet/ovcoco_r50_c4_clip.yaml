# The OV-COCO recipe with CLIP's text encoder, as Detic has it. Detic's C4 checkpoints import to this.
_BASE_: ovcoco_r50_c4.yaml
OUTPUT_DIR: output/ovcoco_r50_c4_clip
TEXT:
  ENCODER: clip
  MODEL: timm/vit_base_patch32_clip_224.openai
