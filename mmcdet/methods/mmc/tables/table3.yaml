title: The LVIS model on other data sets, AP50
benchmark: ovlvis
note: The small scales have one test set, which stands for all three.
columns:
  COCO: {score: bbox/AP50, dataset: coco_2017_val}
  Objects365: {score: bbox/AP50, dataset: objects365_v2_val}
  Open Images: {score: bbox/AP50, dataset: openimages_val}
rows:
  ViLD-text: {paper: [43.4, 15.8, 36.1], quoted: true}
  Detic-base: {paper: [55.3, 19.2, null], quoted: true}
  DetPro: {paper: [53.8, 18.8, 37.2], quoted: true}
  ViLD: {paper: [55.6, 18.2, null], quoted: true}
  Detic: {paper: [55.9, 20.4, null], quoted: true}
  MMC-Det: {paper: [56.4, 21.4, 38.6]}
