title: The layers that the divergence constraint and distillation use, OV-COCO AP50
benchmark: ovcoco
set: {MMCDET.TEACHER.LAYERS: 6}
columns:
  Novel: {score: bbox/AP50-novel}
  Base: {score: bbox/AP50-base}
  All: {score: bbox/AP50}
rows:
  Layer 1: {paper: [31.9, 52.1, 46.9], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [1]}}
  Layer 2: {paper: [33.4, 51.9, 47.3], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [2]}}
  Layer 3: {paper: [33.4, 52.1, 47.4], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [3]}}
  Layer 4: {paper: [33.1, 52.3, 47.5], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [4]}}
  Layer 5: {paper: [33.2, 52.2, 47.4], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [5]}}
  Layer 6: {paper: [33.5, 52.2, 47.5], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [-1]}}
  Layers 1 and 2: {paper: [33.5, 52.0, 47.4], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [1, 2]}}
  Layers 5 and 6: {paper: [33.2, 52.1, 47.3], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [5, 6]}}
  Layers 3 to 6: {paper: [32.7, 51.9, 47.0], set: {MMCDET.TEACHER.ATTENTION_LAYERS: [3, 4, 5, 6]}}
