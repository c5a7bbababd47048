title: Training data, Fixed AP on LVIS minival
benchmark: ablation
set: {ALIGNDET.MATCHING: one_to_one}
note: The mini scale has no grounding data.
columns:
  AP: {score: bbox/AP}
  APr: {score: bbox/APr}
  APc: {score: bbox/APc}
  APf: {score: bbox/APf}
rows:
  Objects365: {paper: [29.3, 25.1, 27.5, 30.4], set: {SOLVER.SOURCES: [boxes]}}
  Objects365 and CC3M: {paper: [31.6, 29.6, 31.9, 31.7], set: {SOLVER.SOURCES: [boxes, captions]}}
  Objects365, GoldG and CC3M:
    paper: [37.9, 36.5, 38.1, 39.4]
    set: {SOLVER.SOURCES: [boxes, grounding, captions]}
