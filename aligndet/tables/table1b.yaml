title: Region-text matching, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
note: The last row is not in the paper. Under one-to-one matching the mask rarely changes anything.
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  bbox: {paper: [30.1, 28.9, 37.3, 30.8], set: {ALIGNDET.MATCHING: bbox}}
  One-to-one: {paper: [31.6, 29.6, 31.9, 31.7], set: {ALIGNDET.MATCHING: one_to_one}}
  One-to-many: {paper: [31.2, 31.5, 30.9, 31.5], set: {ALIGNDET.MATCHING: one_to_many}}
  One-to-many, no mask: {set: {ALIGNDET.MATCHING: one_to_many, ALIGNDET.KEEP_SHARE: 1}}
