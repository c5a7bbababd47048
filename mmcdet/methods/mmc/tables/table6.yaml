title: The losses, added one at a time
note: At the mini scale, the LVIS columns repeat the COCO runs.
columns:
  COCO novel: {score: bbox/AP50-novel, benchmark: ovcoco}
  COCO all: {score: bbox/AP50, benchmark: ovcoco}
  LVIS rare: {score: segm/APr, benchmark: ovlvis}
  LVIS all: {score: segm/AP, benchmark: ovlvis}
rows:
  Detection: {paper: [0.3, 39.2, 16.4, 30.2], stage: boxes}
  + caption:
    paper: [11.1, 40.6, 18.6, 30.3]
    stage: stage1
    set: {MMCDET.WEIGHTS.IMAGE: 0, MMCDET.WEIGHTS.MLM: 0, MMCDET.WEIGHTS.DIVERGENCE: 0}
  + image:
    paper: [28.5, 45.7, 19.3, 30.4]
    stage: stage1
    set: {MMCDET.WEIGHTS.MLM: 0, MMCDET.WEIGHTS.DIVERGENCE: 0}
  + D-MLM: {paper: [31.0, 46.1, 19.3, 30.4], stage: stage1}
  + vanilla MLM, distilled:
    paper: [27.7, 45.5, 18.8, 30.3]
    set: {MMCDET.WEIGHTS.DIVERGENCE: 0}
    against: + image
  + D-MLM, distilled: {paper: [33.5, 47.5, 21.1, 31.0], against: + D-MLM}
