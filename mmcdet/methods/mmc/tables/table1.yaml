title: OV-COCO, AP50
benchmark: ovcoco
columns:
  Novel: {score: bbox/AP50-novel}
  All: {score: bbox/AP50}
rows:
  Supervised (Base): {paper: [0.3, 39.2], stage: boxes}
  WSDDN: {paper: [20.5, 24.6], quoted: true}
  Cap2Det: {paper: [20.3, 20.1], quoted: true}
  OVR-CNN: {paper: [22.8, 39.9], quoted: true}
  HierKD: {paper: [20.3, 43.2], quoted: true}
  Detic: {paper: [27.8, 45.0], quoted: true}
  PB-OVD: {paper: [30.8, 42.1], quoted: true}
  PromptDet: {paper: [26.6, 50.6], quoted: true}
  ViLD: {paper: [27.6, 51.3], quoted: true}
  MMC-Det: {paper: [33.5, 47.5]}
  RegionCLIP, boxes from LVIS: {paper: [26.8, 47.5], quoted: true}
  VL-PLM, boxes from LVIS: {paper: [34.4, 53.5], quoted: true}
