title: The divergence threshold, OV-COCO novel AP50
benchmark: ovcoco
note: The paper's lowest and highest scores during training are not measured here.
columns:
  Stage 1: {score: bbox/AP50-novel, stage: stage1}
  Stage 2: {score: bbox/AP50-novel}
rows:
  alpha 0.1: {paper: [31.0, 33.7], set: {MMCDET.TEACHER.DIVERGENCE_THRESHOLD: 0.1}}
  alpha 0.3: {paper: [31.2, 33.4], set: {MMCDET.TEACHER.DIVERGENCE_THRESHOLD: 0.3}}
  alpha 0.5: {paper: [31.0, 33.5], set: {MMCDET.TEACHER.DIVERGENCE_THRESHOLD: 0.5}}
  alpha 0.7: {paper: [31.3, 34.0], set: {MMCDET.TEACHER.DIVERGENCE_THRESHOLD: 0.7}}
  alpha 0.9: {paper: [31.5, 32.9], set: {MMCDET.TEACHER.DIVERGENCE_THRESHOLD: 0.9}}
