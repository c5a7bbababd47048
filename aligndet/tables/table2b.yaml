title: Swin-T after fine-tuning, Fixed AP on LVIS minival and AP on ODinW-13
benchmark: lvis
note: Only the full scale has ODinW.
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
  ODinW-13: {score: odinw, benchmark: odinw}
rows:
  GLIP: {paper: [null, null, null, null, 65.2], quoted: true}
  GLIPv2: {paper: [50.1, null, null, null, 66.5], quoted: true}
  MQ-GLIP: {paper: [50.4, 43.8, 52.6, 50.3, 68.3], quoted: true}
  AlignDet: {paper: [50.6, 44.1, 53.2, 50.8, 69.1]}
