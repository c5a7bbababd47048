# Detectron2's keys that mmcdet does not honour, and what to use instead. The first pattern that fits
# a key holds.
"*.NUM_CLASSES": The classes come from the data, so leave it out.
"*_PROPOSAL*": Proposals are always made by the model, so leave it out.
"*.PROPOSAL_FILES_*": Proposals are always made by the model, so leave it out.
"*KEYPOINT*": There are no keypoints. MODEL.MASK_ON adds masks.
MODEL.SEM_SEG_HEAD.*: There is no semantic segmentation. MODEL.MASK_ON adds instance masks.
MODEL.PANOPTIC_FPN.*: There is no panoptic segmentation. MODEL.MASK_ON adds instance masks.
MODEL.RETINANET.*: The one-stage detector is MODEL.META_ARCHITECTURE TextATSS, with MODEL.ATSS.
MODEL.ROI_HEADS.NAME: >-
  Choose the head with MODEL.ROI_BOX_HEAD.NAME: Res5Head for Res5ROIHeads, or FastRCNNConvFCHead for
  StandardROIHeads. MODEL.ROI_BOX_CASCADE_HEAD.IOUS makes it a cascade.
"*.CLS_AGNOSTIC_*": Boxes and masks are always the same for every class, so leave it out.
"*.POOLER_TYPE": Pooling is always ROIAlignV2. Set its size with POOLER_RESOLUTION.
"*.POOLER_SAMPLING_RATIO": Pooling always adapts its samples to the box. Set its size with POOLER_RESOLUTION.
"*.IOU_LABELS": Set IOU_THRESHOLDS; the labels are always Detectron2's defaults.
"*LOSS_WEIGHT": All detection losses share MMCDET.WEIGHTS.DETECTION.
"*.BBOX_REG_LOSS_TYPE": Box regression is always L1. MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS scales its targets.
"*.SMOOTH_L1_BETA": Box regression is always L1. MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS scales its targets.
MODEL.ROI_MASK_HEAD.*: The mask head is always Mask R-CNN's. Set its NUM_CONV, CONV_DIM and POOLER_RESOLUTION.
MODEL.ANCHOR_GENERATOR.ANGLES: Boxes are upright. Set the anchors' SIZES and ASPECT_RATIOS.
MODEL.*: It always has Detectron2's default value, so leave it out.
INPUT.CROP.*: List detectron2.RandomCrop under INPUT.AUGMENTATIONS, or use INPUT.RESIZE_CROP.
INPUT.MIN_SIZE_TRAIN_SAMPLING: List every size in INPUT.MIN_SIZE_TRAIN.
INPUT.MASK_FORMAT: Masks are learned from polygons, so leave it out.
DATALOADER.ASPECT_RATIO_GROUPING: Steps are always grouped so. INPUT.SHAPE_GROUPS makes finer groups.
DATALOADER.*: Set DATALOADER.REPEAT_THRESHOLD above 0 for repeat factor sampling.
SOLVER.REFERENCE_WORLD_SIZE: SOLVER.IMS_PER_BATCH is the total on any number of GPUs, so leave it out.
"SOLVER.*BIAS*": Biases use SOLVER.BASE_LR and SOLVER.WEIGHT_DECAY.
SOLVER.NESTEROV: Set SOLVER.MOMENTUM, or SOLVER.OPTIMIZER AdamW.
SOLVER.CLIP_GRADIENTS.*: CLIP_TYPE full_model clips the L2 norm of all gradients together.
SOLVER.*: Set the schedule with SOLVER.LR_SCHEDULER_NAME, STEPS, GAMMA and WARMUP_ITERS.
TEST.AUG.*: There is no test-time augmentation. Raise INPUT.MIN_SIZE_TEST for small objects.
TEST.PRECISE_BN.*: Norms never use batch statistics. Set MODEL.RESNETS.NORM FrozenBN or GN.
TEST.EXPECTED_RESULTS: Use `mmcdet compare` on two runs' folders.
VIS_PERIOD: report.html shows detections. A hook in SOLVER.HOOKS can draw more.
CUDNN_BENCHMARK: Set torch.backends.cudnn.benchmark in a script that calls mmcdet.train.
"*": It has no meaning here, so leave it out.
