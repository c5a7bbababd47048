# `make env` builds this in .conda/ and then installs the project there with pip.
name: mmcdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.12
  - pip
  - detectron2 =0.6
  - pytorch >=2.10,<2.12
  - torchvision >=0.25,<0.27
  - spacy >=3.8,<3.9
  - spacy-model-en_core_web_sm >=3.8,<3.9
