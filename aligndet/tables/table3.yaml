title: LVIS val
benchmark: swin_t
note: >-
  Our ResNet-50 row is standard box AP without rare boxes, and our Swin-T row is zero-shot Fixed AP.
  The quoted rows mix protocols, and minival with val. The paper's average of the four is left out.
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  ViLD, R50: {paper: [25.5, 16.6, 24.6, 30.3], quoted: true}
  DetPro, R50: {paper: [25.9, 19.8, 25.6, 28.9], quoted: true}
  Detic, R50: {paper: [30.9, 19.5, null, null], quoted: true}
  BARON, R50: {paper: [29.5, 23.2, 29.3, 32.5], quoted: true}
  CoDet, R50: {paper: [30.7, 23.4, 30.0, 34.6], quoted: true}
  VLDet, R50: {paper: [30.1, 21.7, 29.8, 34.3], quoted: true}
  AlignDet, R50: {paper: [30.2, 23.7, 30.1, 34.3], benchmark: r50}
  Detic, Swin-B: {paper: [38.4, 23.9, 40.2, 42.8], quoted: true}
  DetCLIP, Swin-T: {paper: [28.4, 25.0, 27.0, 31.6], quoted: true}
  GLIP, Swin-T: {paper: [26.5, 21.3, 21.7, 31.2], quoted: true}
  GLIPv2, Swin-T: {paper: [29.7, null, null, null], quoted: true}
  DetCLIPv2, Swin-T: {paper: [32.8, 31.0, 31.7, 34.8], quoted: true}
  VLDet, Swin-T: {paper: [34.1, 27.5, 32.7, 35.1], quoted: true}
  CoDet, Swin-B: {paper: [39.2, 29.4, 39.5, 43.0], quoted: true}
  MQ-GLIP, Swin-T: {paper: [30.4, 21.0, 27.5, 34.6], quoted: true}
  AlignDet, Swin-T: {paper: [34.1, 30.5, 32.1, 36.2], dataset: lvis_v1_val_fixed}
