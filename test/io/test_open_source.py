import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from insitu_ros.errors import BadInput
from insitu_ros.io.open_source import open_source
from insitu_ros.io.writers import Recording, write_photo


def build_uniform_image(gray_level, shape=(48, 64)):
    return np.full((*shape, 3), gray_level, np.uint8)


def read_gray_levels(source):
    """Round to multiples of 20, to allow for lossy compression."""
    return [round(frame.image.mean() / 20) * 20 for frame in source]


def test_directory_is_read_in_natural_order_without_other_files(tmp_path):
    for name, gray_level in [("frame10.png", 60), ("Frame2.JPG", 40), ("frame1.jpeg", 20), ("frame11 é.webp", 80)]:
        write_photo(tmp_path / name, build_uniform_image(gray_level))
    for name in ("Thumbs.db", "notes.txt", "._frame1.jpeg", ".DS_Store"):
        (tmp_path / name).write_bytes(b"not an image")
    (tmp_path / "album.jpg").mkdir()
    source = open_source(tmp_path)
    assert source.count == 4
    assert source.fps is None
    assert read_gray_levels(source) == [20, 40, 60, 80]


def test_shell_glob_is_sorted_naturally(tmp_path):
    for number in (10, 2):
        write_photo(tmp_path / f"{number}.png", build_uniform_image(20 * number))
    (tmp_path / "notes.txt").touch()
    source = open_source(*sorted(tmp_path.iterdir()), fps=4)
    assert [(frame.file.name, frame.stamp) for frame in source] == [("2.png", 0), ("10.png", 0.25)]


@pytest.mark.parametrize(("orientation", "quarter_turn_count"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, orientation, quarter_turn_count):
    upright = build_uniform_image(0)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(upright, quarter_turn_count)).save(tmp_path / "a.jpg", exif=exif)
    [frame] = open_source(tmp_path / "a.jpg")
    assert cv2.absdiff(frame.image, upright).mean() < 2


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_every_pixel_mode_is_converted_to_bgr(tmp_path, mode):
    if mode == "I;16":
        photo = Image.new(mode, (8, 6), 102 * 257)  # 257 scales 8 bits to 16
    else:
        photo = Image.new("RGB", (8, 6), (102, 102, 102)).convert(mode)
    path = tmp_path / ("a.jpg" if mode == "CMYK" else "a.png")
    photo.save(path)
    [frame] = open_source(path)
    assert frame.image == pytest.approx(build_uniform_image(102, (6, 8)), abs=2)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.avi", "clip.webm", "concat:a 100%d.MKV"])
def test_recording_is_read_back_with_its_stamps(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with Recording(Path(name), 10) as video:
        for gray_level in (40, 120, 200):
            video.write(build_uniform_image(gray_level))
    source = open_source(name)
    frames = list(source)
    assert source.count == 3
    assert source.fps == 10
    assert read_gray_levels(frames) == [40, 120, 200]
    assert [frame.stamp for frame in frames] == pytest.approx([0, 0.1, 0.2])


def test_recording_letterboxes_frames_of_another_size(tmp_path):
    with Recording(tmp_path / "a.mp4", 29.97002997) as video:
        video.write(build_uniform_image(200, (47, 63)))
        video.write(build_uniform_image(200, (96, 48)))
    _, second = open_source(tmp_path / "a.mp4")
    assert second.image.shape == (48, 64, 3)
    assert (second.image[24, :, 1] > 100).sum() == 24


@pytest.mark.skipif(not os.environ.get("INSITU_TEST_DATA"), reason="INSITU_TEST_DATA is not set")
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_metadata_of_phone_videos_is_applied(degrees):
    path = Path(os.environ["INSITU_TEST_DATA"], "inputs", f"phone-{degrees}.mov")
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
    _, unrotated_image = capture.read()
    first_frame = next(iter(open_source(path)))
    assert np.array_equal(first_frame.image, np.rot90(unrotated_image, -degrees // 90))


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("clip.mp4", "clip.mp4 cannot be read as a video"),
        ("notes.txt", "notes.txt cannot be read as a video"),
        ("photo.jpg", "photo.jpg: .*not a readable image"),
        ("IMG_1.HEIC", "Export it as JPEG"),
        ("run.bag", "run.bag cannot be read as a bag"),
        ("run.mcap", "run.mcap cannot be read as a bag"),
        ("run.db3", "run.db3 cannot be read as a bag"),
    ],
)
def test_corrupt_file_is_rejected_by_name(tmp_path, name, expected_message):
    (tmp_path / name).write_bytes(b"corrupt contents")
    with pytest.raises(BadInput, match=expected_message):
        list(open_source(tmp_path / name))


def test_truncated_video_is_read_with_a_warning(tmp_path, caplog):
    path = tmp_path / "a.avi"
    with Recording(path, 10) as video:
        for seed in range(100):
            video.write(np.random.default_rng(seed).integers(0, 255, (48, 64, 3), np.uint8))
    assert len(list(open_source(path))) == 100
    assert caplog.text == ""

    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 40 < len(list(open_source(path))) < 55
    assert "of its 10.0 s" in caplog.text


def test_option_that_does_not_apply_to_the_source_is_rejected(tmp_path):
    with Recording(tmp_path / "a.mp4", 10) as video:
        video.write(build_uniform_image(0))
    with pytest.raises(BadInput, match="Only a bag has topics"):
        open_source(tmp_path / "a.mp4", depth="/depth")
    with pytest.raises(BadInput, match="Only photos can be given a frame rate"):
        open_source(tmp_path / "a.mp4", fps=5)


def test_missing_source_is_rejected_by_name(tmp_path):
    with pytest.raises(BadInput, match=r"no file or directory .*gone\.mp4"):
        open_source(tmp_path / "gone.mp4")
    with pytest.raises(BadInput, match="no photos in the directory"):
        open_source(tmp_path)
    with pytest.raises(BadInput, match="Webcam 63 gives no frames"):
        open_source("63")
