"""Swin's shifted windows, against attention over the whole map with a mask."""

import pytest
import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch.testing import assert_close

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.checkpoints.trained import testing_overrides as overrides_of
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.backbones.swin import PadFirstBlock, pad_before_shifting

WINDOW, SHIFT = 4, 2


def plain_attention(attention, maps):
    height, width = maps.shape[1:3]
    padded = F.pad(maps, (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
    places = torch.cartesian_prod(*map(torch.arange, padded.shape[1:3]))
    windows = (places + WINDOW - SHIFT) // WINDOW
    together = (windows[:, None] == windows).all(dim=2)
    steps = (places[:, None] - places).clamp(1 - WINDOW, WINDOW - 1) + WINDOW - 1
    bias = attention.relative_position_bias_table[steps[..., 0] * (2 * WINDOW - 1) + steps[..., 1]]
    mask = bias.permute(2, 0, 1).masked_fill(~together, -torch.inf)
    parts = attention.qkv(padded.flatten(1, 2)).unflatten(2, (3, attention.num_heads, -1))
    mixed = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4), mask)
    return attention.proj(mixed.transpose(1, 2).flatten(2)).view_as(padded)[:, :height, :width]


@pytest.mark.parametrize("size", [(8, 12), (9, 12), (10, 7), (3, 5)])
@torch.no_grad()
def test_a_shifted_block_attends_to_its_neighbours(size):
    block = SwinTransformerBlock(
        8, (16, 16), 2, window_size=WINDOW, shift_size=SHIFT, dynamic_mask=True
    )
    block.attn.relative_position_bias_table.normal_()
    maps = torch.randn(2, *size, 8)
    wanted = plain_attention(block.attn, maps)
    is_whole = not (size[0] % WINDOW or size[1] % WINDOW)
    assert torch.allclose(block._attn(maps), wanted, atol=1e-5) == is_whole  # timm's own
    pad_before_shifting(block)
    assert_close(block._attn(maps), wanted)


def test_a_checkpoint_that_was_trained_in_timms_order_keeps_it(tiny_trainer, tmp_path):
    def pads_first(model):
        return any(isinstance(module, PadFirstBlock) for module in model.modules())

    sizes = ["embed_dim", 8, "depths", [2, 1, 1, 1], "num_heads", [1, 1, 1, 1]]
    trainer = tiny_trainer(
        "aligndet/swin_t.yaml",
        MODEL__TIMM__NAME="swin_tiny_patch4_window7_224",
        MODEL__TIMM__OPTIONS=["strict_img_size", False, *sizes],
    )
    trainer.save(tmp_path / "last.pth")
    checkpoint = Checkpoint.read(tmp_path / "last.pth")
    assert pads_first(trainer.method) and pads_first(TrainedModel(checkpoint).detector)
    released = Checkpoint.read(tmp_path / "last.pth")
    del released.content["config"]["MODEL.TIMM.SWIN_PADS_FIRST"]
    assert not pads_first(TrainedModel(released, overrides_of(trainer.cfg)).detector)
    resumed = Trainer(trainer.cfg, trainer.data, released)
    resumed.save(tmp_path / "later.pth")
    assert not pads_first(resumed.method)
    assert not pads_first(TrainedModel(tmp_path / "later.pth").detector)
