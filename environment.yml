# `make env` builds this in .conda/. All else comes from PyPI, but for what the Makefile copies in.
name: mmcdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python =3.14
  - pip
