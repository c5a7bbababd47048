"""OWL from a file to its boxes, against transformers' model and processor."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mmcdet.benchmarks.made_up import picture_files, words
from mmcdet.benchmarks.timing import race
from mmcdet.benchmarks.training import Bench
from mmcdet.inference.detector import Detector

NUM_NAMES = 10


def save_random_owl(
    folder: Path, version: str = "OwlViT", text: Any = None, vision: Any = None
) -> None:
    """B/32, unless sizes are given. Its tokenizer spells words out."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    def part(name: str) -> Any:
        return getattr(transformers, version + name)

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{sign}</w>" for sign in letters), "<|startoftext|>", "<|endoftext|>"]
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = part("Config")(
        text_config={"vocab_size": len(tokens), **ends, **(text or {})}, vision_config=vision
    )
    config.projection_dim = config.text_config.hidden_size
    torch.manual_seed(0)
    model = part("ForObjectDetection")(config)
    for head in (model.class_head, model.box_head):  # its own would saturate every sigmoid
        for weight in head.parameters():
            torch.nn.init.normal_(weight, std=0.5 / config.vision_config.hidden_size**0.5)
    torch.nn.init.constant_(model.class_head.logit_scale.bias, 5)
    torch.nn.init.constant_(model.class_head.logit_shift.bias, -0.5)
    model.save_pretrained(folder)
    tokenizer = transformers.CLIPTokenizer(
        {token: number for number, token in enumerate(tokens)},
        [],
        pad_token="!",
        model_max_length=config.text_config.max_position_embeddings,
    )
    side = config.vision_config.image_size
    images = part("ImageProcessor")(size={"height": side, "width": side})
    part("Processor")(images, tokenizer).save_pretrained(folder)


def owl_inference(bench: Bench) -> dict[str, float]:
    """OWL-ViT B/32 with ten names. `stock` is transformers as its documentation shows it."""
    import transformers

    transformers.logging.disable_progress_bar()
    save_random_owl(folder := bench.folder / "owl")
    detector, names = Detector.load(folder, "auto", bench.overrides), words(NUM_NAMES)
    device, texts = detector.model.device, [[f"a photo of a {name}" for name in names]]
    stock = transformers.OwlViTForObjectDetection.from_pretrained(folder).to(device)
    processor = transformers.OwlViTProcessor.from_pretrained(folder)

    @torch.inference_mode()
    def run_stock(files: Iterator[Path]) -> None:
        picture = Image.open(next(files)).convert("RGB")
        outputs = stock(**processor(text=texts, images=picture, return_tensors="pt").to(device))
        sizes = [picture.size[::-1]]
        (found,) = processor.post_process_grounded_object_detection(outputs, 0.1, sizes)
        found["boxes"].cpu()

    def run_stock_alike(files: Iterator[Path]) -> None:
        with detector.model.precision():
            run_stock(files)

    sides = {
        "ours": lambda files: detector(next(files), names),
        "stock": run_stock,
        "stock in our precision": run_stock_alike,
    }
    files = picture_files(bench.folder)[::3]
    runners = {name: functools.partial(run, itertools.cycle(files)) for name, run in sides.items()}
    return race(runners, device, bench.repeats)
