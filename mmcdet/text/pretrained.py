"""Loading BERT and CLIP as data. A checkpoint chooses which, so their files are not trusted."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mmcdet.utils.files import read_json
from mmcdet.utils.hub import model_folder
from mmcdet.utils.weight_budget import weight_budget

BERT_FILES = (
    ["config.json"],
    ["tokenizer.json", "vocab.txt"],
    ["model.safetensors", "pytorch_model.bin"],
)
CLIP_FILES = (
    ["open_clip_config.json"],
    ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"],
)


def load_bert(model: str) -> tuple[Any, Any]:
    """Its tokenizer and its network."""
    from transformers import AutoTokenizer, BertConfig, BertModel, logging

    logging.set_verbosity_error()  # it would list the pre-training heads that go unused
    logging.disable_progress_bar()
    folder = model_folder(model, BERT_FILES, optional=["tokenizer_config.json"])
    config = BertConfig.from_json_file(folder / "config.json")
    # Either makes transformers load more: a quantiser's kernels, or an adapter's base model.
    if hasattr(config, "quantization_config") or (folder / "adapter_config.json").exists():
        raise ValueError("it is quantised or an adapter, not a plain BERT")
    with sized_by_weights(folder):
        BertModel(config, add_pooling_layer=False)
    tokenizer = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    # On a GPU, transformers would otherwise fetch compiled kernels from the Hub, and run them.
    bert, loading = BertModel.from_pretrained(
        folder,
        add_pooling_layer=False,
        use_kernels=False,
        attn_implementation="sdpa",
        local_files_only=True,
        output_loading_info=True,
    )
    if loading["missing_keys"]:
        raise ValueError(f"its weights lack {min(loading['missing_keys'])}")
    return tokenizer, bert


def load_clip(model: str) -> Any:
    """open_clip's model, less its image tower."""
    import open_clip

    folder = model_folder(model, CLIP_FILES)
    config = read_json(folder / "open_clip_config.json")["model_cfg"]
    tower = config["vision_cfg"].get("timm_model_name") or ""
    if config["text_cfg"].get("hf_model_name") or ":" in tower:  # these would be fetched too
        raise ValueError("its config names another repository")
    if config.pop("custom_text", False):
        raise ValueError("its text tower is not CLIP's")
    config["vision_cfg"].pop("timm_model_pretrained", None)
    with sized_by_weights(folder):
        open_clip.CLIP(**config)
    network = open_clip.create_model(f"local-dir:{folder}", require_pretrained=True)
    del network.visual, network.logit_scale
    return network


@contextlib.contextmanager
def sized_by_weights(folder: Path) -> Iterator[None]:
    """What is built here takes no memory, and must fit the folder's weights."""
    files = [file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin", ".pth")]
    if not files:
        raise FileNotFoundError("it has no weights")
    message = (
        f"TEXT.MODEL: the config in {folder} is of a far larger model than its weights. "
        "Get the folder again."
    )
    with torch.device("meta"), weight_budget(sum(f.stat().st_size for f in files), message):
        yield
