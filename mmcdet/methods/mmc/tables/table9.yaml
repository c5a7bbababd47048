title: The teacher's accuracy on masked concepts of held-out captions
benchmark: ovcoco
columns:
  Accuracy: {score: masked_concepts/accuracy, stage: stage1}
rows:
  Vanilla MLM: {paper: [81.7], set: {MMCDET.WEIGHTS.DIVERGENCE: 0}}
  D-MLM: {paper: [85.4]}
