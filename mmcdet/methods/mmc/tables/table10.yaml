title: Text encoders, OV-LVIS mask AP
benchmark: ovlvis
columns:
  APr: {score: segm/APr}
  APc: {score: segm/APc}
  APf: {score: segm/APf}
  AP: {score: segm/AP}
rows:
  Boxes only, BERT:
    paper: [4.1, 30.0, 35.0, 27.1]
    stage: boxes
    set: &bert {TEXT.ENCODER: bert, TEXT.MODEL: google-bert/bert-base-uncased}
  Boxes only, CLIP:
    paper: [16.3, 31.0, 35.4, 30.0]
    stage: boxes
    small: &clip {TEXT.ENCODER: clip, TEXT.MODEL: timm/resnet50_clip.openai, TEXT.STATES: contextual}
  MMC-Det, BERT: {paper: [16.4, 31.3, 35.0, 30.2], set: *bert, against: "Boxes only, BERT"}
  MMC-Det, CLIP: {paper: [21.1, 30.9, 35.5, 31.0], small: *clip, against: "Boxes only, CLIP"}
