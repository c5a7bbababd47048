title: Noise removal
note: At the mini scale, the LVIS columns repeat the COCO runs.
columns:
  COCO novel: {score: bbox/AP50-novel, benchmark: ovcoco}
  COCO all: {score: bbox/AP50, benchmark: ovcoco}
  LVIS rare: {score: segm/APr, benchmark: ovlvis}
  LVIS all: {score: segm/AP, benchmark: ovlvis}
rows:
  With: {paper: [33.5, 47.5, 21.1, 31.0]}
  Without: {paper: [32.5, 47.0, 20.7, 30.8], set: {MMCDET.DISTILL.NOISE_REMOVAL: false}}
