title: Regions kept per concept, OV-COCO AP50
benchmark: ovcoco
note: >-
  The paper only plots these, and its default is 10. Any K from MMCDET.NUM_REGIONS up keeps every
  region: that is 128 at full size, 24 at mini and 8 at demo.
columns:
  Novel: {score: bbox/AP50-novel}
  All: {score: bbox/AP50}
rows:
  K = 2: {set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 2}}
  K = 5: {set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 5}}
  K = 10: {paper: [33.5, 47.5], set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 10}}
  K = 20: {set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 20}}
  K = 50: {set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 50}}
  K = 128: {set: {MMCDET.TEACHER.REGIONS_PER_CONCEPT: 128}}
