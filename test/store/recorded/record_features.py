"""Records the shipped model's float32 outputs on simulated scenes, so that tests can use them without the encoder.

Run `python test/store/recorded/record_features.py` after a change to the model or to the simulation.

Keys are `IMAGE/FEATURE`. The image `clutter` shows four objects, and also has `boxes`: their true boxes, xyxy as
fractions of the frame, in the order of `OBJECTS`. The images `NAME K` are close-ups of the first three objects, and
also have `mask_fraction`, from the true mask.
"""

from pathlib import Path

import cv2
import numpy as np
import torch

from insitu_ros.imaging.boxes import xywh_to_xyxy
from insitu_ros.imaging.images import downsample_by_two, get_image_size, resize_image
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.features import OBJECT_CROP_SIZE, resize_to_patch_grid
from insitu_ros.network.modules.encoder_network import build_encoder_network
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration
from insitu_ros.store.persistence.keyframe import compute_crop_window

CLUTTER_PATCH_COUNT = 768
CLOSE_UP_STAMPS = (0.0, 2.0, 1.0)  # seconds; the last view lies between the other two
CLOSE_UP_SCALE = 1.6  # crop side over object side


def compute_features(network, image):
    outputs = {name: tensor[0].numpy() for name, tensor in network(torch.from_numpy(image)[None]).items()}
    for name in ("proposal_map", "hand_logits", "context"):
        outputs[name] = outputs[name].astype(np.float16)
    return outputs


def record_clutter(network):
    shot = Clutter(OBJECTS[:4]).shoot(0)
    image = resize_to_patch_grid(shot.image, CLUTTER_PATCH_COUNT)
    boxes_by_name = {instance.name: xywh_to_xyxy(instance.box) for instance in shot.ground_truth}
    true_boxes = np.array([boxes_by_name[name] for name in OBJECTS[:4]]) / np.tile(get_image_size(shot.image), 2)
    return compute_features(network, image) | {"half_resolution_image": downsample_by_two(image), "boxes": true_boxes}


def record_close_up(network, shot):
    [instance] = shot.ground_truth
    x, y, width, height = instance.box
    mask = np.zeros(shot.image.shape[:2], np.float32)
    mask[y : y + height, x : x + width] = instance.mask
    window = compute_crop_window(mask, CLOSE_UP_SCALE)
    features = compute_features(network, resize_image(shot.image[window], (OBJECT_CROP_SIZE, OBJECT_CROP_SIZE)))
    mask_fraction = cv2.resize(mask[window], features["patches"].shape[:2], interpolation=cv2.INTER_AREA)
    return features | {"mask_fraction": mask_fraction.ravel()}


def record_features():
    network = build_encoder_network(Checkpoint.read(), "")
    images = {"clutter": record_clutter(network)}
    for name in OBJECTS[:3]:
        demonstration = Demonstration(name, held=False)
        for index, stamp in enumerate(CLOSE_UP_STAMPS):
            images[f"{name} {index}"] = record_close_up(network, demonstration.shoot(stamp))
    return images


if __name__ == "__main__":
    arrays = {
        f"{image}/{key}": array for image, features in record_features().items() for key, array in features.items()
    }
    np.savez_compressed(Path(__file__).with_name("features.npz"), **arrays)
