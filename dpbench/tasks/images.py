"""Classifies images. They are held as bytes at their own size, and scaled on the device."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import convert_to_rgb
from dpbench.tasks.examples import Examples, Tensors
from dpbench.tasks.readout import reading_only
from dpbench.tasks.task import Batch, Classification

PIXELS_PER_TOKEN = 16 * 16
LEAST_TOKENS = 16
CHUNK = 5000  # images that are open at once
MOST_SHIFT = 1 / 8  # of the side


def shift_and_flip(pixels: Tensor) -> Tensor:
    """Moves each of [n, 3, H, W] by whole pixels, filling by reflection, and mirrors half of them."""
    draws = torch.rand(len(pixels), 3, device=pixels.device, dtype=pixels.dtype) * 2 - 1
    maps = torch.zeros(len(pixels), 2, 3, device=pixels.device, dtype=pixels.dtype)
    maps[:, 0, 0], maps[:, 1, 1], maps[:, :, 2] = 1 - 2 * (draws[:, 0] < 0), 1, 2 * MOST_SHIFT * draws[:, 1:]
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(maps, list(pixels.shape), align_corners=False)
        return F.grid_sample(pixels, grid, mode="nearest", padding_mode="reflection", align_corners=False)


class Images(Classification):
    def __init__(
        self, settings: TaskSettings, image_size: int, image_mean: list[float], image_std: list[float]
    ) -> None:
        self.settings, self.image_size = settings, image_size
        self.gain = (1 / (255 * torch.tensor(image_std))).view(-1, 1, 1)
        self.offset = (-torch.tensor(image_mean) / torch.tensor(image_std)).view(-1, 1, 1)

    def _examples(self, pixels: np.ndarray, labels: Any) -> Examples:
        tokens = max(LEAST_TOKENS, self.image_size**2 // PIXELS_PER_TOKEN) * max(1, self.settings.augmentations)
        return Tensors({"pixels": torch.from_numpy(pixels), "labels": torch.tensor(labels)}, tokens)

    def encode(self, rows: Any) -> Examples:
        (column,) = self.settings.columns
        chunks = (rows.select(range(start, min(start + CHUNK, len(rows)))) for start in range(0, len(rows), CHUNK))
        images = [np.asarray(convert_to_rgb(image)) for chunk in chunks for image in chunk[column][:]]
        for row, image in enumerate(images):
            if image.shape != images[0].shape:
                raise UsageError(f"the image in row {row} differs in size from the first; resize them all alike")
        return self._examples(np.stack(images), self._labels(rows))

    def _labels(self, rows: Any) -> Any:
        return rows[self.settings.label][:]

    def invent(self, lengths: list[int], rng: np.random.Generator) -> Examples:
        pixels = rng.integers(256, size=(len(lengths), self.image_size, self.image_size, 3), dtype=np.uint8)
        return self._examples(pixels, self._random_labels(len(lengths), rng))

    def _random_labels(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.settings.classes, size=count)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """An example's views are averaged before clipping, so that it still counts once (De et al., 2022)."""
        views = self.settings.augmentations
        if not views or not model.training:
            return super().loss(model, batch)
        copies = {name: tensor.repeat_interleave(views, dim=0) for name, tensor in batch.items()}
        return super().loss(model, copies).view(-1, views).mean(1)

    def stock_loss(self, model: Any, batch: Batch) -> Tensor:
        return self.losses(self._whole_logits(model, batch), batch["labels"])

    def logits(self, model: Any, batch: Batch) -> Tensor:
        with reading_only(model):
            return self._whole_logits(model, batch)

    def _whole_logits(self, model: Any, batch: Batch) -> Tensor:
        weight = next(model.parameters())
        self.gain, self.offset = self.gain.to(weight), self.offset.to(weight)
        pixels = batch["pixels"].permute(0, 3, 1, 2).to(weight.dtype) * self.gain + self.offset
        if self.settings.augmentations and model.training:
            pixels = shift_and_flip(pixels)
        if pixels.shape[2:] != (self.image_size,) * 2:
            pixels = F.interpolate(pixels, size=self.image_size, mode="bilinear")
        if not hasattr(model, "config"):
            return model(pixels)
        other_size = hasattr(model.config, "patch_size") and model.config.image_size != self.image_size
        return model(pixels, **{"interpolate_pos_encoding": True} if other_size else {}).logits


class Attributes(Images):
    """Several labels for each image, each true or false. Loss and accuracy are means over them."""

    def _labels(self, rows: Any) -> Any:
        return np.array([rows[name][:] for name in self.settings.attributes]).T > 0

    def _random_labels(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((count, len(self.settings.attributes))) < 0.5

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.softplus(logits.float() * (1 - 2 * labels.float())).mean(1)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits > 0
