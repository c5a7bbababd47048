title: The number of proposals, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  k = 25: {paper: [30.2, 29.6, 30.4, 30.6], set: {ALIGNDET.PROPOSALS.COUNT: 25}}
  k = 50: {paper: [30.9, 30.3, 30.5, 31.2], set: {ALIGNDET.PROPOSALS.COUNT: 50}}
  k = 100: {paper: [31.6, 29.6, 31.9, 31.7], set: {ALIGNDET.PROPOSALS.COUNT: 100}}
  k = 200: {paper: [31.1, 29.5, 30.7, 31.4], set: {ALIGNDET.PROPOSALS.COUNT: 200}}
