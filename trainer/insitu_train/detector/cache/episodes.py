"""Access to one episode's cached renders, backbone tokens and labels. `render.render_episode` describes an episode."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from insitu_ros.network.features import PATCH_SIZE
from insitu_ros.network.modules.heads import build_head_inputs
from insitu_train.detector.cache import storage
from insitu_train.detector.cache.storage import Tensors
from insitu_train.rendering.instance_codes import NO_IDENTITY

ImageKind = Literal["scene", "view"]
IMAGE_KINDS: tuple[ImageKind, ...] = ("scene", "view")

TOKEN_QUANTIZATION_SCALE = 21  # int8 levels per unit; the backbone clamps its tokens to ±6
LABEL_CELLS_PER_PATCH = 4  # along each side of a patch, in the subsampled instance maps

PHOTO_SCENE_INDICES = (-1, -3)  # one warp of each of the two photos that end an episode's scenes


@dataclass
class Episode:
    """Files are memory-mapped, so hundreds of episodes can be open at once."""

    work_directory: Path
    file_name: str

    def __reduce__(self) -> tuple:
        """Pickle without the cached tensors: each worker process maps the files again."""
        return Episode, (self.work_directory, self.file_name)

    def get_path(self, cache_directory: str) -> Path:
        return self.work_directory / cache_directory / self.file_name

    def _read_rendered_tensor(self, key: str) -> Tensor:
        with safe_open(self.get_path(storage.RENDER_DIRECTORY), "pt") as file:
            return file.get_tensor(key)

    def read_images(self, kind: ImageKind) -> Tensor:
        """Return (image_count, height, width, 3) BGR uint8."""
        return self._read_rendered_tensor(f"{kind}s")

    def read_instance_maps(self, kind: ImageKind) -> Tensor:
        """Return (image_count, height, width) instance codes."""
        return self._read_rendered_tensor(f"{kind}_instances")

    @cached_property
    def code_identities(self) -> Tensor:
        """(256,) the identity of each instance code, or `NO_IDENTITY`."""
        return self._read_rendered_tensor("identity").clone()

    @cached_property
    def is_object_code(self) -> Tensor:
        return self.code_identities != NO_IDENTITY

    @cached_property
    def identities(self) -> list[int]:
        """The distinct object identities, in ascending order."""
        return self.code_identities[self.is_object_code].unique().tolist()

    @cached_property
    def _tokens(self) -> Tensors:
        return load_file(self.get_path(storage.TOKEN_DIRECTORY))

    @cached_property
    def _labels(self) -> Tensors:
        return load_file(self.get_path(storage.PATCH_LABEL_DIRECTORY))

    @cached_property
    def similarity_cache(self) -> Tensors:
        """The tensors that `similarity_maps.cache_similarity_maps` wrote."""
        return load_file(self.get_path(storage.SIMILARITY_DIRECTORY))

    def get_patch_codes(self, kind: ImageKind) -> Tensor:
        """Return (image_count, rows, columns) uint8: the code of the object that dominates each patch, or 0."""
        return self._labels[f"{kind}_codes"]

    def get_patch_identities(self, kind: ImageKind) -> Tensor:
        """Return the identity of each patch's dominant object, or `NO_IDENTITY`."""
        return self.code_identities[self.get_patch_codes(kind).long()]

    def get_mask_fractions(self, kind: ImageKind) -> Tensor:
        """Return the fraction of each patch that its dominant object covers, as float32."""
        return self._labels[f"{kind}_mask_fractions"].float()

    def get_color_histograms(self, kind: ImageKind) -> Tensor:
        """Return (image_count, rows, columns, 48) float16."""
        return self._labels[f"{kind}_color_histograms"]

    def get_patch_tokens(self, kind: ImageKind) -> Tensor:
        """Return (image_count, rows, columns, 1152) int8, without the class token."""
        grid_shape = self.get_patch_codes(kind).shape[1:]
        return self._tokens[f"{kind}s"][:, 1:].unflatten(1, grid_shape)

    def compute_head_inputs(self, kind: ImageKind, index: Any = slice(None)) -> Tensor:
        """Return the heads' inputs for the images or patches that `index` selects from (image_count, rows, columns)."""
        return dequantize_head_inputs(self.get_patch_tokens(kind)[index], self.get_color_histograms(kind)[index])

    @property
    def scene_count(self) -> int:
        return len(self.get_patch_codes("scene"))

    def get_cell_codes(self, scene_index: int) -> Tensor:
        """Return the scene's instance map, subsampled to `LABEL_CELLS_PER_PATCH`."""
        return self._labels["scene_cell_codes"][scene_index]

    def get_visible_identities(self, scene_index: int) -> list[int]:
        visible_codes = self.get_cell_codes(scene_index).unique().long()
        return self.code_identities[visible_codes].tolist()

    def get_pixel_boxes(self, scene_index: int) -> Tensor:
        """Return (256, 4): the box of each instance code as xyxy in pixels, or zeros if the code is absent."""
        return self._labels["scene_boxes"][scene_index]

    def get_patch_boxes(self, scene_index: int) -> np.ndarray:
        """Return the same boxes in patch units."""
        return self.get_pixel_boxes(scene_index).numpy() / PATCH_SIZE


def list_episodes(work_directory: Path, split: str) -> list[Episode]:
    paths = sorted((work_directory / storage.RENDER_DIRECTORY).glob(f"{split}-*.safetensors"))
    return [Episode(work_directory, path.name) for path in paths]


def dequantize_head_inputs(tokens: Tensor, color_histograms: Tensor) -> Tensor:
    """Concatenate int8 tokens and color histograms, as bfloat16 under autocast and otherwise as float32."""
    dtype = torch.bfloat16 if torch.is_autocast_enabled(tokens.device.type) else torch.float32
    return build_head_inputs(tokens.to(dtype) / TOKEN_QUANTIZATION_SCALE, color_histograms.to(dtype))
