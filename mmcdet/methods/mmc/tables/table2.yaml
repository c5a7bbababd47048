title: OV-LVIS, mask AP
benchmark: ovlvis
columns:
  APr: {score: segm/APr}
  APc: {score: segm/APc}
  APf: {score: segm/APf}
  AP: {score: segm/AP}
rows:
  Supervised (Base): {paper: [16.3, 31.0, 35.4, 30.0], stage: boxes}
  WSDDN: {paper: [16.5, null, null, 30.0], quoted: true}
  ViLD: {paper: [16.6, 24.6, 30.3, 25.5], quoted: true}
  RegionCLIP: {paper: [17.1, 27.4, 34.0, 28.2], quoted: true}
  VL-PLM: {paper: [17.2, 23.7, 35.1, 27.0], quoted: true}
  Detic: {paper: [19.3, 30.8, 34.9, 30.4], quoted: true}
  DetPro: {paper: [19.8, 25.6, 28.9, 25.9], quoted: true}
  MMC-Det: {paper: [21.1, 30.9, 35.5, 31.0]}
