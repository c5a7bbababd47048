"""Run under torchrun: save the first step's gradients for each of some configs."""

import sys

import torch

from mmcdet.config import load_config, stage_config
from mmcdet.data.sources import load_training_data
from mmcdet.engine import gradients
from mmcdet.engine.feed import announce
from mmcdet.engine.trainer import Trainer
from mmcdet.utils import distributed


def first_gradients(config_file, *overrides):
    cfg = load_config(config_file, overrides)
    cfg = stage_config(cfg, cfg.STAGES[-1])
    trainer = Trainer(cfg, load_training_data(cfg))
    scalars = trainer.compute_gradients(announce(trainer.steps[0])).read()
    weights = trainer.method.named_parameters()
    return scalars, {name: weight.grad.cpu() for name, weight in weights if weight.requires_grad}


def main():
    gradients.BUCKET_SIZE = 2000  # so that toy models send several
    for config_file in sys.argv[1:]:
        torch.save(first_gradients(config_file), f"{config_file}.rank{distributed.rank()}")


if __name__ == "__main__":
    distributed.launch(main)
