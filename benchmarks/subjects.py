"""Four real models, with inputs to calibrate on and other inputs to judge by.

The texts are pages of the Python language reference. The images are crops of the photographs that
scikit-image ships. No page and no photograph is used for both purposes.
"""

from __future__ import annotations

import random
from pathlib import Path
from pydoc_data.topics import topics

import skimage
import torch
import transformers
from PIL import Image

import weightpress as wp

MODELS = {
    "t5": ("google-t5/t5-base", transformers.T5EncoderModel),
    "vit": ("google/vit-base-patch16-224", transformers.ViTModel),
    "dinov2": ("facebook/dinov2-small", transformers.Dinov2Model),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModel),
}
TEST_INPUTS, TOKENS = 16, 96
RUNS = 9
"""A calibration set has this many runs. Each is 8 pieces of text, or 4 crops of one photograph."""
_BYTES_PER_COLUMN = 564
_TEST_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "rocket.jpg", "camera.png")
_OTHER_PHOTOGRAPHS = (
    "coffee.png", "motorcycle_left.png", "hubble_deep_field.jpg", "retina.jpg", "ihc.png",
    "coins.png", "brick.png", "grass.png", "gravel.png", "moon.png", "page.png", "clock_motion.png",
)  # fmt: skip


class Subject:
    def __init__(self, name: str) -> None:
        self.repository, kind = MODELS[name]
        self.has_images = name in ("vit", "dinov2")
        options = {"add_pooling_layer": False} if name == "vit" else {}
        self.model = kind.from_pretrained(self.repository, **options).bfloat16().float().eval()
        self.model.config.use_cache = False
        self.weights = {
            f"{key}.weight": part.weight.detach().bfloat16()
            for key, part in self.model.named_modules()
            if isinstance(part, torch.nn.Linear)
        }

    def test_inputs(self) -> list[torch.Tensor]:
        """Each is a batch of one."""
        chance = random.Random(0)
        if self.has_images:
            return [_crop(name, chance)[None] for name in _TEST_PHOTOGRAPHS for _ in range(4)]
        return list(self._tokens(_pieces()[0]).split(1))

    def calibration_runs(self, seed: int) -> list[torch.Tensor]:
        chance = random.Random(seed)
        if self.has_images:
            names = chance.sample(_OTHER_PHOTOGRAPHS, RUNS)
            return [torch.stack([_crop(name, chance) for _ in range(4)]) for name in names]
        return list(self._tokens(chance.sample(_pieces()[1], 8 * RUNS)).split(8))

    def calibrate(self, runs: list[torch.Tensor]) -> wp.Calibration:
        """Record these runs, with as much memory for each column as Flux gets by default."""
        columns = sum(weight.shape[1] for weight in self.weights.values())
        recorder = wp.Recorder(self.model, memory=_BYTES_PER_COLUMN * columns, probes=1)
        for batch in runs:
            with torch.inference_mode(), recorder.recording():
                self.model(batch)
        return recorder.snapshot()

    def _tokens(self, texts: list[str]) -> torch.Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository)
        return tokenizer(texts, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids


def _pieces() -> tuple[list[str], list[str]]:
    """Pieces of text to test on, and pieces to calibrate on that share no passage with those."""
    pages = sorted({" ".join(page.split()) for page in topics.values() if len(page) > 1500})
    short = [page for page in pages if len(page) < 6000]
    tests = [page[:800] for page in random.Random(0).sample(short, TEST_INPUTS)]
    others = [page for page in pages if not any(test[100:200] in page for test in tests)]
    pieces = {page[at : at + 800] for page in others for at in range(0, len(page) - 800, 800)}
    return tests, sorted(pieces)


def _crop(name: str, chance: random.Random) -> torch.Tensor:
    image = Image.open(Path(skimage.data_dir) / name).convert("RGB")
    side = int(min(image.size) * chance.uniform(0.5, 1))
    left, top = (chance.randint(0, length - side) for length in image.size)
    crop = image.crop((left, top, left + side, top + side)).resize((224, 224))
    pixels = torch.frombuffer(bytearray(crop.tobytes()), dtype=torch.uint8)
    return pixels.reshape(224, 224, 3).permute(2, 0, 1) / 127.5 - 1
