"""Camera effects that narrow the domain gap between renders and real images. Images are BGR uint8."""

import cv2
import numpy as np

from insitu_ros.imaging.images import encode_jpeg, get_image_size

ILLUMINATION_GRID_SHAPE = (3, 4)  # control points of the smooth gain field
ILLUMINATION_STD = 0.1
LOG_EXPOSURE_STD = 0.2
LOG_WHITE_BALANCE_STD = 0.06
SATURATION_RANGE = (0.7, 1.3)
MAX_NOISE_STD = 5  # intensity levels
LOG_GAMMA_MEAN = 0.05
LOG_GAMMA_STD = 0.22

# Cumulative probabilities of the filters. The remaining images get none.
DEFOCUS_CUMULATIVE_PROBABILITY = 0.35
MOTION_BLUR_CUMULATIVE_PROBABILITY = 0.5
SHARPENING_CUMULATIVE_PROBABILITY = 0.7
DEFOCUS_SIGMA_RANGE_PIXELS = (0.4, 1.1)
MOTION_KERNEL_SIDE = 7  # pixels
SHARPENING_SIGMA_PIXELS = 1.2
SHARPENING_AMOUNT = 0.7

ANTIALIASING_SIGMA_PIXELS = 0.55  # the renderer does no multisampling
JPEG_QUALITY_RANGE = (60, 98)


def simulate_camera(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply anti-aliasing, sensor noise and JPEG compression."""
    image = cv2.GaussianBlur(image, (3, 3), ANTIALIASING_SIGMA_PIXELS)
    image = apply_sensor_noise(image, rng)
    jpeg = encode_jpeg(image, quality=int(rng.integers(*JPEG_QUALITY_RANGE)))
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR))


def apply_sensor_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Randomize illumination, exposure, white balance, saturation, sharpness, pixel noise and gamma."""
    control_points = rng.normal(1, ILLUMINATION_STD, ILLUMINATION_GRID_SHAPE).astype(np.float32)
    illumination = cv2.resize(control_points, get_image_size(image), interpolation=cv2.INTER_CUBIC)
    log_gains = rng.normal(0, LOG_EXPOSURE_STD) + rng.normal(0, LOG_WHITE_BALANCE_STD, 3)
    pixels = image * illumination[..., None] * np.exp(log_gains).astype(np.float32)

    gray = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None]
    pixels = gray + (pixels - gray) * rng.uniform(*SATURATION_RANGE)
    pixels = _blur_or_sharpen(pixels, rng)
    pixels += rng.standard_normal(pixels.shape, np.float32) * rng.uniform(0, MAX_NOISE_STD)

    gamma = np.exp(rng.normal(LOG_GAMMA_MEAN, LOG_GAMMA_STD))
    tone_curve = (255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8)
    return cv2.LUT(np.clip(pixels, 0, 255).astype(np.uint8), tone_curve)


def _blur_or_sharpen(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Filter a float32 image."""
    type_sample = rng.random()
    if type_sample < DEFOCUS_CUMULATIVE_PROBABILITY:
        return cv2.GaussianBlur(pixels, (0, 0), rng.uniform(*DEFOCUS_SIGMA_RANGE_PIXELS))
    if type_sample < MOTION_BLUR_CUMULATIVE_PROBABILITY:
        kernel = np.zeros((MOTION_KERNEL_SIDE, MOTION_KERNEL_SIDE), np.float32)
        center = (MOTION_KERNEL_SIDE // 2, MOTION_KERNEL_SIDE // 2)
        cv2.line(kernel, center, rng.integers(0, MOTION_KERNEL_SIDE, 2).tolist(), 1.0)
        return cv2.filter2D(pixels, -1, kernel / kernel.sum())
    if type_sample < SHARPENING_CUMULATIVE_PROBABILITY:
        blurred = cv2.GaussianBlur(pixels, (0, 0), SHARPENING_SIGMA_PIXELS)
        return (1 + SHARPENING_AMOUNT) * pixels - SHARPENING_AMOUNT * blurred
    return pixels
