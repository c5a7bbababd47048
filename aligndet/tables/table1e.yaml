title: The temperature, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  eta 1: {paper: [30.5, 28.7, 30.1, 30.0], set: {ALIGNDET.CONTRAST_TEMPERATURE: 1}}
  eta 0.5: {paper: [31.6, 29.6, 31.9, 31.7], set: {ALIGNDET.CONTRAST_TEMPERATURE: 0.5}}
  eta 0.2: {paper: [31.2, 29.5, 31.3, 30.8], set: {ALIGNDET.CONTRAST_TEMPERATURE: 0.2}}
  eta 0.05: {paper: [28.7, 27.3, 28.9, 29.5], set: {ALIGNDET.CONTRAST_TEMPERATURE: 0.05}}
