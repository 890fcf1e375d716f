"""Downloads and verifies the pinned DINOv2-small weights, which is the product's only network access."""

import hashlib
import os
from pathlib import Path

from insitu_ros.errors import ModelError

REPOSITORY = "facebook/dinov2-small"
FILENAME = "model.safetensors"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"


def get_backbone_path(directory: str = "") -> Path:
    """Return the verified weights in `directory`, or else in Hugging Face's cache, downloading them if necessary."""
    path = Path(directory).expanduser() / FILENAME if directory else _fetch_from_hub(force_download=False)
    if _has_expected_checksum(path):
        return path
    if not directory:
        path = _fetch_from_hub(force_download=True)  # the cached file is damaged
        if _has_expected_checksum(path):
            return path
    raise ModelError(f"{path} is missing, or is not the file of {REPOSITORY} at revision {REVISION}")


def _has_expected_checksum(path: Path) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256


def _fetch_from_hub(force_download: bool) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(REPOSITORY, FILENAME, revision=REVISION)
    if isinstance(cached_path, str) and not force_download:
        return Path(cached_path)
    try:
        return Path(hf_hub_download(REPOSITORY, FILENAME, revision=REVISION, force_download=force_download))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise ModelError(
            f"Could not download {REPOSITORY} (88 MB, needed once): {error}. "
            f"Without a network, copy its {FILENAME} to a directory and give that as the `backbone` setting."
        ) from error
