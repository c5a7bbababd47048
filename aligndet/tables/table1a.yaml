title: Proposal scores, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
note: The last two rows are not in the paper. Similarity is DetCLIPv2's score.
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  Class: {paper: [27.9, 26.8, 28.2, 28.5], set: {ALIGNDET.PROPOSALS.SCORE: class}}
  IoU: {paper: [29.8, 29.1, 30.2, 30.3], set: {ALIGNDET.PROPOSALS.SCORE: iou}}
  Centerness: {paper: [30.5, 28.5, 30.8, 30.4], set: {ALIGNDET.PROPOSALS.SCORE: centerness}}
  o_k, b = 0.4: {paper: [28.7, 27.5, 29.6, 30.8], set: {ALIGNDET.PROPOSALS.BIAS: 0.4}}
  o_k, b = 0: {paper: [31.6, 29.6, 31.9, 31.7], set: {ALIGNDET.PROPOSALS.BIAS: 0}}
  o_k, b = 0.1: {paper: [31.2, 30.4, 31.5, 31.1], set: {ALIGNDET.PROPOSALS.BIAS: 0.1}}
  Similarity: {set: {ALIGNDET.PROPOSALS.SCORE: similarity}}
  o_k by text: {set: {ALIGNDET.PROPOSALS.SCORE: objectness_by_text}, against: 'o_k, b = 0'}
