"""The contact sheet of `insitu discover`: a grid of panels, each with one object's name and a row of its views."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from insitu_ros.imaging.drawing import draw_label, get_label_color
from insitu_ros.io.writers import letterbox
from insitu_ros.store.persistence.keyframe import Keyframe

TILES_PER_PANEL = 4
BACKGROUND_GRAY = 24
TILE_BACKGROUND_GRAY = 40

# The layout of a panel, in pixels.
TILE_SIZE = 144
TILE_GAP = 4
SIDE_MARGIN = 12
TOP_MARGIN = 34  # holds the name
BOTTOM_MARGIN = 6
LABEL_ORIGIN = (13, 30)  # x and y of the name's bottom-left corner
PANEL_WIDTH = 2 * SIDE_MARGIN + TILES_PER_PANEL * TILE_SIZE + (TILES_PER_PANEL - 1) * TILE_GAP
PANEL_HEIGHT = TOP_MARGIN + TILE_SIZE + BOTTOM_MARGIN


def draw_contact_sheet(keyframes_by_name: Mapping[str, Sequence[Keyframe]]) -> np.ndarray:
    """Return a roughly square BGR image. `keyframes_by_name` must not be empty."""
    panels = [_draw_panel(name, keyframes) for name, keyframes in keyframes_by_name.items()]
    # A panel is about TILES_PER_PANEL times as wide as it is high.
    column_count = max(1, round(math.sqrt(len(panels) / TILES_PER_PANEL)))
    while len(panels) % column_count:
        panels.append(_create_blank_panel())
    rows = [np.hstack(panels[start : start + column_count]) for start in range(0, len(panels), column_count)]
    return np.vstack(rows)


def _draw_panel(name: str, keyframes: Sequence[Keyframe]) -> np.ndarray:
    visible_keyframes = [keyframe for keyframe in keyframes if not keyframe.negative and keyframe.decode_mask().any()]
    stride = max(1, len(visible_keyframes) // TILES_PER_PANEL)
    sampled_keyframes = visible_keyframes[::stride]
    panel = _create_blank_panel()
    for tile_index, keyframe in enumerate(sampled_keyframes[:TILES_PER_PANEL]):
        tile = letterbox(_crop_to_mask(keyframe), (TILE_SIZE, TILE_SIZE), TILE_BACKGROUND_GRAY)
        left = SIDE_MARGIN + tile_index * (TILE_SIZE + TILE_GAP)
        panel[TOP_MARGIN : TOP_MARGIN + TILE_SIZE, left : left + TILE_SIZE] = tile
    draw_label(panel, name, LABEL_ORIGIN, get_label_color(name))
    return panel


def _create_blank_panel() -> np.ndarray:
    return np.full((PANEL_HEIGHT, PANEL_WIDTH, 3), BACKGROUND_GRAY, np.uint8)


def _crop_to_mask(keyframe: Keyframe) -> np.ndarray:
    rows, columns = np.nonzero(keyframe.decode_mask())
    return keyframe.decode_image()[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
