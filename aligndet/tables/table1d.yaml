title: The contrastive loss's weight, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  lambda 0.05: {paper: [30.7, 29.6, 29.8, 31.2], set: {ALIGNDET.WEIGHTS.CONTRASTIVE: 0.05}}
  lambda 0.2: {paper: [31.6, 29.6, 31.9, 31.7], set: {ALIGNDET.WEIGHTS.CONTRASTIVE: 0.2}}
  lambda 0.5: {paper: [30.8, 29.3, 31.2, 30.4], set: {ALIGNDET.WEIGHTS.CONTRASTIVE: 0.5}}
  lambda 1: {paper: [29.1, 27.4, 28.7, 29.5], set: {ALIGNDET.WEIGHTS.CONTRASTIVE: 1}}
