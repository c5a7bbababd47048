# Every config key, with its default, but for a method's own, which are in its folder.
# Keys that Detectron2 has keep their meaning.
# `!choice [a, b]` allows those values only; the first is the default.

OUTPUT_DIR: output/run
SEED: 0  # negative: draw one, and record it in the run's config.yaml

# Stages run in this order, each from the weights of the one before, with a fresh schedule.
# `STAGE.<name>.<KEY>` replaces KEY during that stage.
STAGES: [train]

DATASETS:  # each entry is a built-in name or a mapping; see datasets/README.md
  TRAIN: []  # images with boxes
  GROUNDING: []  # images whose boxes are named by phrases of a caption
  CAPTIONS: []  # images with captions
  UNLABELLED: []  # images that a model labels as a stage begins, which then join those with boxes
  TEST: []  # scored after each stage
  TEST_CAPTIONS: []  # held-out captions, for the report's pictures and the teacher's accuracy

DATALOADER:
  NUM_WORKERS: 4  # per rank; at most one for each core
  FILTER_EMPTY_ANNOTATIONS: true  # leave out training images that have no box
  DROP_TEST_PICTURES: false  # leave out training pictures that have the bytes of a test picture
  REPEAT_THRESHOLD: 0.0  # repeat images of classes that are in a smaller share of the images
  MAX_UNREADABLE_SHARE: 0.01  # unreadable training images are replaced, up to this share

INPUT:
  FORMAT: !choice [BGR, RGB]
  MIN_SIZE_TRAIN: [800]  # short side of box images; one is drawn per step
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_CAPTIONS: [400]
  MAX_SIZE_CAPTIONS: 667
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  RESIZE_CROP:  # in training, in place of the sizes above: long side = SIDE x a scale, then crop
    ENABLED: false
    SIDE: 640
    SCALES: [0.1, 2.0]
    CAPTION_SIDE: 320
    CAPTION_SCALES: [0.5, 1.5]
  SQUARE:  # OWL's, in place of all the sizes above
    SIDE: 0  # 0: off
    PAD: false  # OWLv2 pads a picture to a square; OWL-ViT stretches it
    SCALES: [1.0, 1.0]  # in training: the lowest and highest zoom, after which it is cropped
  RANDOM_FLIP: !choice [horizontal, none]
  # Before resizing, such as [detectron2.RandomFlip, {torchvision.ColorJitter: {hue: 0.1}}].
  AUGMENTATIONS: []  # of box images
  CAPTION_AUGMENTATIONS: []  # of images with captions or phrases, which they could make untrue
  # A step takes portrait pictures or landscape ones, on a canvas that holds any such picture.
  # Each ratio of long to short side here divides both groups again: less padding, more canvases.
  SHAPE_GROUPS: []
  PAD_MULTIPLE_TRAIN: 32  # of a canvas's sides
  PAD_MULTIPLE_TEST: 1  # each picture is padded by itself, and those of one size run together

TEXT:
  ENCODER: !choice [bert, clip, owl]
  MODEL: google-bert/bert-base-uncased  # a Hugging Face name or a folder
  # Last hidden states, or BERT's input word embeddings. mixed: the former for the teacher alone.
  STATES: !choice [contextual, static, mixed]
  PROMPTS: ["a {}"]  # a name's vector is the mean over these
  MAX_TOKENS: 64  # longer texts are cut
  TRAINABLE: false  # at SOLVER.TEXT_LR_FACTOR times the rate
  CACHE: false  # remember encoded texts in memory; pays where captions repeat

CONCEPTS:
  MIN_COUNT: 5  # rarer concepts stay in the caption as words, but are never a target
  ADD_TEST_NAMES: false  # add the test classes' names and synonyms; results record it
  EXTRA_NAMES: []  # add these; the model also looks for them when it is given no classes

LABELLING:  # of DATASETS.UNLABELLED; see docs/self-training.md
  WEIGHTS: ""  # the labeller; by default the model that the stage starts from
  CLASSES: []  # besides those with boxes; by default the concepts of the images' captions
  THRESHOLD: 0.0  # the least score of a label; 0: the labeller's own
  SOFT: false  # TextRCNN: learn every box, also a doubtful one, as far as it is certain

MODEL:
  METHOD: MMCDet  # what trains the detector
  META_ARCHITECTURE: TextRCNN  # the detector
  DEVICE: auto  # the best one present, or any PyTorch device
  WEIGHTS: ""  # a checkpoint of ours, an OWL's name or folder, or a ResNet's ImageNet weights
  KEEP_START: false  # keep WEIGHTS in the checkpoint, to find the classes that this run does not teach
  MASK_ON: false  # TextRCNN: also predict masks, learned from the boxes that have polygons
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  BACKBONE:
    NAME: build_folded_resnet_backbone  # or build_{folded_resnet_fpn,timm,fused_timm,timm_fpn,vit,fused_vit}_backbone, or Detectron2's
    FREEZE_AT: 2  # 1: the stem; 2: res2 too; ... 5: all. A ViT's stages are quarters of its blocks
    CACHE_GB: 0.0  # disk space for each frozen backbone's outputs on a CPU; 0: no cache
  RESNETS:
    DEPTH: 50
    OUT_FEATURES: [res4]
    NUM_GROUPS: 1
    WIDTH_PER_GROUP: 64
    STRIDE_IN_1X1: true
    RES2_OUT_CHANNELS: 256
    STEM_OUT_CHANNELS: 64
    # Only Detectron2's own build_resnet_backbone takes other values of these.
    NORM: !choice [FrozenBN, GN]  # batch statistics would tie a picture's result to its batch
    RES5_DILATION: 1
    DEFORM_ON_PER_STAGE: [false, false, false, false]  # needs a compiled Detectron2 on a GPU
    DEFORM_MODULATED: false
    DEFORM_NUM_GROUPS: 1
  TIMM:
    NAME: resnet50.a1_in1k
    PRETRAINED: true
    OUT_FEATURES: [res4]  # res2 to res5, by stride
    VIT_BLOCKS: [12]  # in their place, of a vision transformer: block<n> is the map after block n
    OPTIONS: []  # key, value, ... for timm.create_model
    SWIN_PADS_FIRST: true  # before it shifts windows; false is timm's order. A checkpoint keeps its own
  FUSION:  # build_fused_{timm,vit}_backbone: adds the map `fused`, at the backbone's finest stride
    CHANNELS: 128
    NUM_CONVS: 1
    EXTRA_LEVELS: 0  # fused2, fused4, ...: `fused`, averaged to coarser strides
    FINER_LEVEL: false  # fused_fine: `fused`, deconvolved to half of its stride
  FPN:
    IN_FEATURES: []  # for our backbones, none means all of OUT_FEATURES
    FUSE_TYPE: !choice [sum, avg]
    OUT_CHANNELS: 256
    NORM: !choice ["", GN]
  PROPOSAL_GENERATOR:
    NAME: !choice [RPN, CenterNet]
  CENTERNET:
    IN_FEATURES: [p3, p4, p5, p6, p7]
    SIZE_RANGES: [[0, 80], [64, 160], [128, 320], [256, 640], [512, 10000000]]  # half the diagonal
    NUM_CONVS: 4
    PRE_NMS_TOPK_TRAIN: 4000  # per level
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TEST: 256
    NMS_THRESH: 0.9
    BACKGROUND_WEIGHT: 1.0  # of the negatives outside every true box, where objects may lack one
  ANCHOR_GENERATOR:
    NAME: DefaultAnchorGenerator
    SIZES: [[32, 64, 128, 256, 512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
    OFFSET: 0.0
  RPN:
    HEAD_NAME: StandardRPNHead
    IN_FEATURES: [res4]
    CONV_DIMS: [-1]
    IOU_THRESHOLDS: [0.3, 0.7]
    BATCH_SIZE_PER_IMAGE: 256
    POSITIVE_FRACTION: 0.5
    PRE_NMS_TOPK_TRAIN: 12000  # per level
    PRE_NMS_TOPK_TEST: 6000
    POST_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TEST: 1000
    NMS_THRESH: 0.7
  ROI_HEADS:
    IN_FEATURES: [res4]
    IOU_THRESHOLDS: [0.5]
    BATCH_SIZE_PER_IMAGE: 512
    POSITIVE_FRACTION: 0.25
    SCORE_THRESH_TEST: 0.05
    NMS_THRESH_TEST: 0.5
    MULT_PROPOSAL_SCORE: false  # score = sqrt(class probability x the proposal's objectness)
  ROI_BOX_HEAD:
    NAME: Res5Head  # or TimmRes5Head, LightHead, FullyConnectedHead, or Detectron2's
    POOLER_RESOLUTION: 14
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0]
    FC_DIM: 256  # of any fully connected layers
    NUM_FC: 0  # these four are FastRCNNConvFCHead's
    NUM_CONV: 0
    CONV_DIM: 256
    NORM: !choice ["", GN]
    DROPOUT: 0.0  # LightHead only
    PREDICT_IOU: false  # also learn how well each box fits, whatever its class, and score by that too
    USE_FED_LOSS: false  # for LVIS: only a sample of the classes are negatives
    FED_LOSS_NUM_CLASSES: 50
    FED_LOSS_GROUP: 8  # images that share a sample, as those of one GPU do in Detic
  ROI_BOX_CASCADE_HEAD:
    IOUS: []  # one per stage; if given, these replace ROI_HEADS' and ROI_BOX_HEAD's
    BBOX_REG_WEIGHTS: [[10.0, 10.0, 5.0, 5.0], [20.0, 20.0, 10.0, 10.0], [30.0, 30.0, 15.0, 15.0]]
  ROI_MASK_HEAD:
    POOLER_RESOLUTION: 14
    NUM_CONV: 4
    CONV_DIM: 256
  OWL:  # The sizes are B/32's. Other weights bring their own.
    WIDTH: 768
    FEEDFORWARD: 3072
    LAYERS: 12
    HEADS: 12
    SIDE: 768  # that it was pretrained at; INPUT.SQUARE.SIDE may differ
    PATCH: 32
    ACTIVATION: !choice [quick_gelu, gelu]
    NORM_EPS: 0.00001
    FIT_VECTORS: false  # before the first step, fit the classes' vectors to up to 256 pictures
    TUNE_HEADS: false
    TUNED_BLOCKS: 0  # the last so many of the trunk
    LR_FACTORS: {VECTORS: 5.0, WORDS: 15.0, CLASS_HEAD: 0.25, BLOCKS: 0.1}  # the box head's is 1
    NUM_REGIONS: 30  # of a captioned picture
    PRE_NMS_TOPK_TEST: 2000
    NMS_THRESH_TEST: 0.5
  CLASSIFIER:
    SCALE: 50.0  # logit = SCALE x cosine, in the classifier and in every caption loss
  CLIP_NAMING:  # TextRCNN with a frozen CLIP ResNet: probability = detector's^(1 - w) x CLIP's^w
    ENABLED: false
    TIMM: {NAME: "", OPTIONS: []}  # one that runs beside the backbone; by default it is the backbone
    ZOOM: 1.0  # that one sees the resized picture so much larger
    POOL: !choice [mean, attention]  # of the values of CLIP's attention pool, over the box
    TEMPERATURE: 0.01
    # What else a region might be. None of OV-COCO's novel classes is among them.
    REFERENCE_NAMES: [
      person, bicycle, car, motorcycle, train, truck, boat, bench, bird, horse, sheep, bear,
      zebra, giraffe, backpack, handbag, suitcase, frisbee, skis, kite, surfboard, bottle, fork,
      spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, pizza, donut, chair, bed,
      toilet, tv, laptop, mouse, remote, microwave, oven, toaster, refrigerator, book, clock,
      vase, toothbrush, background, wall, floor, ground, sky, grass, water, road, tree, building,
      table, snow, sand, ceiling, window, field, room, street, hand]
    TRAINED_WEIGHT: 0.2  # w for the classes that had boxes
    OTHER_WEIGHT: 0.65

CAPTION_LOSSES: {}  # weights, by names in mmcdet.CAPTION_LOSS_REGISTRY

SOLVER:
  SOURCES: [boxes]  # the kinds of data to train on: boxes, grounding, captions
  # together: every step holds a batch of each source, and their losses are averaged.
  # alternate: a step holds one source, so interleaved that all finish an epoch together.
  MIXING: !choice [together, alternate]
  IMS_PER_BATCH: 16  # box or grounding images per step, over all ranks
  CAPTIONS_PER_BATCH: 32  # caption images per step, over all ranks
  IMS_PER_MICRO_BATCH: 0  # most box images in memory at once on a rank; 0: no limit
  CAPTIONS_PER_MICRO_BATCH: 0
  OPTIMIZER: !choice [SGD, AdamW]
  BASE_LR: 0.02
  TEXT_LR_FACTOR: 0.1
  MOMENTUM: 0.9  # AdamW: the first beta
  WEIGHT_DECAY: 0.0001
  WEIGHT_DECAY_NORM: 0.0
  LR_SCHEDULER_NAME: !choice [WarmupMultiStepLR, WarmupCosineLR]
  FIT_TO_DATA: false  # with --boxes or --captions, the command chooses sizes and lengths
  MAX_ITER: 90000  # per stage
  EPOCHS: 0.0  # if not 0, replaces MAX_ITER: passes over the source that takes the most steps
  STEPS: [60000, 80000]
  GAMMA: 0.1
  WARMUP_ITERS: 1000
  WARMUP_FACTOR: 0.001
  WARMUP_METHOD: !choice [linear, constant]
  EMA_DECAY: 0.0  # such as 0.999: checkpoints and scores are then of the weights' moving average
  HOOKS: []  # names in mmcdet.HOOK_REGISTRY
  WRITERS: []  # mlflow, wandb; metrics.json and TensorBoard are always written
  CLIP_GRADIENTS:
    ENABLED: false
    CLIP_TYPE: !choice [value, full_model]  # each value, or the norm of all gradients together
    CLIP_VALUE: 1.0
  AMP:
    ENABLED: false  # autocast on CUDA; ignored elsewhere
    DTYPE: !choice [auto, bfloat16, float16]  # auto: bfloat16 where the card has it
  COMPILE: false  # torch.compile the backbone, the heads and the assignment, once for each canvas
  CHECKPOINT_PERIOD: 5000
  LOG_PERIOD: 20  # losses are read from the device, and checked, only this often and before a save

TEST:
  DETECTIONS_PER_IMAGE: 100  # the LVIS protocols use their own 300
  DETECTIONS_PER_CLASS: 10000  # Fixed AP's cap, over the whole data set
  IMS_PER_BATCH: 4  # per rank
  # Score MODEL.WEIGHTS too. model_final.pth is then the best of it and the stages, by the first test
  # set's AP, and not the last stage.
  KEEP_BEST: false
  EVAL_PERIOD: 0  # if not 0: also score every so many steps, and keep model_best.pth
  EVALUATORS: []  # names in mmcdet.EVALUATOR_REGISTRY
  # Of prediction, evaluation and a cached backbone. auto: 16 bits on a GPU, and on a CPU that has
  # bfloat16 natively.
  DTYPE: !choice [auto, float32, bfloat16, float16]
