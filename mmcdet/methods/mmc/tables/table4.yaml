title: Caption types, OV-COCO AP50
benchmark: ovcoco
columns:
  Stage 1 novel: {score: bbox/AP50-novel, stage: stage1}
  Stage 1 base: {score: bbox/AP50-base, stage: stage1}
  Stage 1 all: {score: bbox/AP50, stage: stage1}
  Stage 2 novel: {score: bbox/AP50-novel}
  Stage 2 base: {score: bbox/AP50-base}
  Stage 2 all: {score: bbox/AP50}
rows:
  Only concepts: {paper: [28.8, 52.4, 46.2, 30.5, 52.2, 46.5], set: {MMCDET.CAPTION_TYPE: concepts}}
  Single word: {paper: [28.7, 52.0, 46.0, 26.8, 49.3, 43.4], set: {MMCDET.CAPTION_TYPE: single}}
  Full caption: {paper: [31.0, 51.4, 46.1, 33.5, 52.4, 47.5]}
