"""Invalid input raises an error that names the cause. Unusual but valid input gives the usual result."""

import io
import os
import random
import shutil
import sqlite3
import unicodedata
from collections import Counter
from contextlib import closing
from operator import methodcaller
from pathlib import Path, PurePath

import cv2
import numpy as np
import pytest
from PIL import Image

from insitu_ros.errors import BadInput, InsituError, NoSuchObject, NoSuchTrack, StorageError, TooLarge
from insitu_ros.imaging.depth import MAX_READING_METERS, build_depth
from insitu_ros.imaging.images import decode_image_bytes, encode_jpeg, limit_image_size
from insitu_ros.imaging.validation import validate_image
from insitu_ros.recognizer import Recognizer
from insitu_ros.records import Entry
from insitu_ros.simulation.scenes import Demonstration

FUZZ_CASE_COUNT = int(os.environ.get("INSITU_FUZZ_CASES", "600"))
SHOT = Demonstration("red mug", size=(320, 240)).shoot(0)
FRAME = SHOT.image
DEPTH = SHOT.depth
INTRINSICS = SHOT.intrinsics
BOX = SHOT.ground_truth[0].box


@pytest.fixture(scope="module")
def mug_recognizer(encoder, tmp_path_factory):
    """A recognizer that knows only "mug", from FRAME. It is shared, so a test must leave it in that state."""
    with Recognizer(tmp_path_factory.mktemp("memory") / "objects.db", quality="fast", discovery=False) as recognizer:
        recognizer.learn("mug", [FRAME], [BOX])
        yield recognizer


@pytest.fixture(scope="module")
def reference_detections(mug_recognizer):
    """The result for FRAME and DEPTH in their usual layouts."""
    detections = mug_recognizer.detect(FRAME, depth=DEPTH, intrinsics=INTRINSICS)
    assert detections[0].name == "mug"
    return detections


def summarize_detections(detections):
    return [(detection.name, detection.box, detection.score) for detection in detections]


class FailingFrameSource:
    def __iter__(self):
        yield FRAME
        raise BadInput("the camera was unplugged")


def build_depth_call(depth=DEPTH, intrinsics=INTRINSICS, distortion=None):
    return methodcaller("detect", FRAME, depth=depth, intrinsics=intrinsics, distortion=distortion)


# For each test id: a call on a recognizer, and a pattern that its error message must contain.
INVALID_CALLS = {
    "frame is None": (methodcaller("detect", None), "cv2.imread gives None"),
    "frame is a path": (methodcaller("detect", "photo.jpg"), "NumPy array, not str"),
    "frame is a Pillow image": (methodcaller("classify", Image.fromarray(FRAME)), "NumPy array, not Image"),
    "frame is VideoCapture.read's tuple": (methodcaller("track", (True, FRAME)), "NumPy array, not tuple"),
    "frame is float": (methodcaller("detect", FRAME / 255), "uint8, not float64"),
    "frame is channels-first": (methodcaller("detect", FRAME.transpose(2, 0, 1)), r"not \(3, 240, 320\)"),
    "frame is a batch": (methodcaller("detect", FRAME[None]), r"not \(1, 240, 320, 3\)"),
    "frame is empty": (methodcaller("detect", FRAME[50:50]), r"not \(0, 320, 3\)"),
    "frame is JPEG data": (methodcaller("detect", np.frombuffer(encode_jpeg(FRAME), np.uint8)), "must have the shape"),
    "min_score is a percentage": (methodcaller("detect", FRAME, 50), "from 0 to 1"),
    "min_score is a string": (methodcaller("classify", FRAME, "0.5"), "from 0 to 1"),
    "min_score is NaN": (methodcaller("detect", FRAME, np.nan), "from 0 to 1"),
    "stamp is None": (methodcaller("track", FRAME, None), "number of seconds"),
    "stamp is NaN": (methodcaller("track", FRAME, np.nan), "number of seconds"),
    "camera is a list": (methodcaller("track", FRAME, camera=["left"]), "camera"),
    "intrinsics are missing": (build_depth_call(intrinsics=None), "needs `intrinsics`"),
    "intrinsics are fx, fy, cx, cy": (build_depth_call(intrinsics=(300, 300, 160, 120)), "3×3"),
    "intrinsics are ragged": (build_depth_call(intrinsics=[[300, 0, 160], [300, 120], [1]]), "3×3"),
    "intrinsics are a dict": (build_depth_call(intrinsics={"fx": 300}), "3×3"),
    "intrinsics are transposed": (build_depth_call(intrinsics=INTRINSICS.T), "transposed"),
    "intrinsics are zero": (build_depth_call(intrinsics=np.zeros(9)), "not calibrated"),
    "distortion has three coefficients": (build_depth_call(distortion=(0.1, 0, 0)), "Distortion must be"),
    "distortion is a model name": (build_depth_call(distortion="plumb_bob"), "Distortion must be"),
    "depth is float millimeters": (build_depth_call(DEPTH * 1000), "Is it in millimet"),
    "depth is uint8": (build_depth_call(FRAME[..., 0]), "not uint8"),
    "depth has three channels": (build_depth_call(FRAME), r"shape \(height, width\)"),
    "depth is int32": (build_depth_call(DEPTH.astype(np.int32)), "not int32"),
    "depth has another aspect ratio": (build_depth_call(DEPTH[:180]), "not registered"),
    "name is None": (methodcaller("learn", None, [FRAME]), "must be text"),
    "name is a class index": (methodcaller("learn", 3, [FRAME]), "not int"),
    "name and frames are swapped": (methodcaller("learn", [FRAME], "cup"), "not list"),
    "name is blank": (methodcaller("learn", " \u00a0\u200b", [FRAME]), "not blank"),
    "name ends in a newline": (methodcaller("learn", "cup\n", [FRAME]), "line break"),
    "name contains NUL": (methodcaller("rename", "mug", "cup\0"), "control character"),
    "name is not UTF-8": (methodcaller("rename", "mug", "caf\udce9"), "not text"),
    "name is an Entry": (methodcaller("forget", Entry(id=1, name="mug", kind="taught", views=1)), "not Entry"),
    "frames is empty": (methodcaller("learn", "mug", [], replace=True), "no frames"),
    "frames is one image": (methodcaller("learn", "cup", FRAME), r"give \[frame\]"),
    "frames is a path": (methodcaller("learn", "cup", Path("cup.mp4")), "list of BGR arrays"),
    "frames contains None": (methodcaller("learn", "mug", [FRAME, None], replace=True), "cv2.imread"),
    "frames raises an error": (methodcaller("learn", "mug", FailingFrameSource(), replace=True), "unplugged"),
    "boxes is one box": (methodcaller("learn", "cup", [FRAME] * 4, BOX), "a list with one a frame"),
    "boxes is a bool": (methodcaller("learn", "cup", [FRAME], True), "`boxes`"),
    "boxes is longer than frames": (methodcaller("learn", "cup", [FRAME], [BOX, BOX]), "more boxes"),
    "box is normalized": (methodcaller("learn", "cup", [FRAME], [(0.2, 0.2, 0.5, 0.5)]), "under 2×2 pixels"),
    "box is a canceled selectROI": (methodcaller("learn", "cup", [FRAME], [(0, 0, 0, 0)]), "under 2×2 pixels"),
    "box is outside the frame": (methodcaller("learn", "cup", [FRAME], [(400, 10, 50, 50)]), "of the 320×240 frame"),
    "box has a negative size": (methodcaller("learn", "cup", [FRAME], [(200, 200, -50, -50)]), "under 2×2 pixels"),
    "box contains NaN": (methodcaller("learn", "cup", [FRAME], [(np.nan, 0, 9, 9)]), "A box must be"),
    "box includes a score": (methodcaller("learn", "cup", [FRAME], [(*BOX, 0.9)]), "A box must be"),
    "depths is one depth map": (methodcaller("learn", "cup", [FRAME], depths=DEPTH), "Depth must be"),
    "depths is a bool": (methodcaller("learn", "cup", [FRAME], depths=True), "`depths`"),
    "replace is a string": (methodcaller("learn", "mug", [FRAME], replace="false"), "True or False"),
    "correct without a box": (methodcaller("correct", "mug", FRAME, None), "box"),
    "discover in one image": (methodcaller("discover", FRAME), r"give \[frame\]"),
    "discover in None": (methodcaller("discover", None), "list of BGR arrays"),
    "export to None": (methodcaller("export", None), "must be a path"),
    "export to a text stream": (methodcaller("export", io.StringIO()), "binary mode"),
    "export to a missing directory": (methodcaller("export", "no such directory/x.zip"), "No such file"),
    "on_clash is unknown": (methodcaller("import_", io.BytesIO(), "overwrite"), "one of refuse, skip"),
}


@pytest.mark.parametrize(("call", "expected_message"), INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_invalid_call_names_its_cause_and_leaves_the_memory_unchanged(mug_recognizer, call, expected_message):
    memory_path = mug_recognizer.config.memory_path
    initial_bytes = memory_path.read_bytes()
    with pytest.raises(BadInput, match=expected_message):
        call(mug_recognizer)
    assert memory_path.read_bytes() == initial_bytes


@pytest.mark.parametrize(
    "call",
    [methodcaller("forget", "Mug"), methodcaller("thumbnail", "Mug"), methodcaller("correct", "Mug", FRAME, BOX)],
    ids=["forget", "thumbnail", "correct"],
)
def test_misspelled_name_gets_a_suggestion(mug_recognizer, call):
    with pytest.raises(NoSuchObject, match='Did you mean "mug"'):
        call(mug_recognizer)


@pytest.mark.parametrize("track_id", [None, 999, [1]])
def test_unknown_track_id_is_rejected(mug_recognizer, track_id):
    with pytest.raises(NoSuchTrack):
        mug_recognizer.learn_track("cup", track_id)


FRAME_LAYOUTS = {
    "Fortran order": np.asfortranarray(FRAME),
    "negative channel stride": FRAME[..., ::-1].copy()[..., ::-1],
    "negative row stride": FRAME[::-1].copy()[::-1],
    "crop of a larger array": np.pad(FRAME, ((3, 3), (5, 5), (0, 0)))[3:-3, 5:-5],
    "read-only": np.frombuffer(FRAME.tobytes(), np.uint8).reshape(FRAME.shape),
    "BGRA": cv2.cvtColor(FRAME, cv2.COLOR_BGR2BGRA),
    "masked array": np.ma.masked_equal(FRAME, 0),
}


@pytest.mark.parametrize("frame", FRAME_LAYOUTS.values(), ids=FRAME_LAYOUTS)
def test_frame_layout_does_not_change_the_detections(mug_recognizer, reference_detections, frame):
    assert summarize_detections(mug_recognizer.detect(frame)) == summarize_detections(reference_detections)


DEPTH_LAYOUTS = {
    "float64": (DEPTH.astype(np.float64), INTRINSICS.tolist()),
    "channel axis": (DEPTH[..., None], INTRINSICS.ravel()),
    "big-endian": (np.round(DEPTH * 1000).astype(">u2"), INTRINSICS.astype(np.float32)),
    "masked array": (np.ma.masked_greater(DEPTH, 1), INTRINSICS),
    "infinities": (np.where(DEPTH > 1, np.inf, DEPTH), INTRINSICS),
    "Fortran order": (np.asfortranarray(DEPTH), tuple(INTRINSICS.ravel())),
}


@pytest.mark.parametrize(("depth", "intrinsics"), DEPTH_LAYOUTS.values(), ids=DEPTH_LAYOUTS)
def test_depth_layout_does_not_change_the_position(mug_recognizer, reference_detections, depth, intrinsics):
    detections = mug_recognizer.detect(FRAME, depth=depth, intrinsics=intrinsics)
    assert detections[0].position == pytest.approx(reference_detections[0].position, abs=0.003)


def generate_from_reused_buffer():
    """Yield FRAME in a buffer that is then overwritten, as a camera SDK may do."""
    buffer = FRAME.copy()
    yield buffer
    buffer[:] = 0


DEMONSTRATION_FACTORIES = {
    "generators": lambda: (iter([FRAME]), (box for box in [BOX])),
    "stacked arrays": lambda: (FRAME[None], np.array([BOX], np.float32)),
    "reused buffer": lambda: (generate_from_reused_buffer(), [np.array(BOX, np.uint8)]),
}


@pytest.mark.parametrize("create_demonstration", DEMONSTRATION_FACTORIES.values(), ids=DEMONSTRATION_FACTORIES)
def test_container_type_does_not_change_what_is_learned(mug_recognizer, reference_detections, create_demonstration):
    frames, boxes = create_demonstration()
    lesson = mug_recognizer.learn("mug", frames, boxes, replace=True)
    assert lesson.views == (mug_recognizer.thumbnail("mug"),)
    assert summarize_detections(mug_recognizer.detect(FRAME)) == summarize_detections(reference_detections)


@pytest.mark.parametrize(
    "name",
    [
        'Zoë\'s <b>"mug"</b> 50% a/b\\c',
        "'); DROP TABLE objects; --",
        "../..",
        "007",
        "杯子 ☕ 👩\u200d🔧",
        "لیوان\u200cها",
        unicodedata.normalize("NFD", "tasse à café"),
        np.str_("cup"),
        "é" * 200,
    ],
    ids=lambda name: ascii(name)[:20],
)
def test_name_is_preserved_through_export_and_import(mug_recognizer, name):
    archive = io.BytesIO()
    mug_recognizer.rename("mug", name)
    try:
        mug_recognizer.export(archive)
        mug_recognizer.forget(unicodedata.normalize("NFC", name))
        assert mug_recognizer.import_(archive) == [name]
        assert [entry.name for entry in mug_recognizer.objects()] == [name]
        assert mug_recognizer.detect(FRAME)[0].name == name
    finally:
        mug_recognizer.rename(name, "mug")


def test_name_with_a_trailing_space_is_not_reported_as_similar_to_itself(mug_recognizer):
    assert mug_recognizer.learn("mug ", [FRAME], [BOX], replace=True).message == 'Learned "mug" from 1 view.'


@pytest.mark.usefixtures("encoder")
def test_settings_accept_pure_paths_and_numpy_scalars(tmp_path):
    memory_path = PurePath(tmp_path, "objects.db")
    with Recognizer(memory_path, min_score=np.float32(0.25), max_discovered=np.int64(7)) as recognizer:
        assert recognizer.config.min_score == 0.25
        assert recognizer.config.max_discovered == 7


def test_invalid_setting_is_rejected_before_the_memory_file_is_created(tmp_path):
    memory_path = tmp_path / "objects.db"
    for settings, expected_message in [
        ({"min_scor": 0.5}, "Did you mean 'min_score'"),
        ({"discovery": "false"}, "of type bool"),
        ({"device": "gpu"}, "one of auto, cpu, cuda"),
        ({"model": tmp_path}, "not a model directory"),
    ]:
        with pytest.raises(InsituError, match=expected_message):
            Recognizer(memory_path, **settings)
    assert not memory_path.exists()


@pytest.mark.usefixtures("encoder")
def test_calls_after_close_raise_storage_error(tmp_path):
    with Recognizer(tmp_path / "objects.db") as recognizer:
        recognizer.close()  # and again on leaving the block
    for call in (methodcaller("objects"), methodcaller("track", FRAME), methodcaller("learn", "mug", [FRAME])):
        with pytest.raises(StorageError, match="has been closed"):
            call(recognizer)


def test_corrupt_discovery_state_does_not_prevent_opening_the_memory(mug_recognizer, tmp_path):
    path = shutil.copy(mug_recognizer.config.memory_path, tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        cursor = connection.execute(
            "INSERT INTO working_memory (fingerprint, arrays) SELECT fingerprint, x'00' FROM descriptions"
        )
        assert cursor.rowcount == 1
    with Recognizer(path) as recognizer:
        assert [entry.name for entry in recognizer.objects()] == ["mug"]


def generate_random_array(rng):
    """Return random bytes in a random dtype, shape and layout. Repeated choices make nearly valid arrays common."""
    dtypes = ["u1"] * 5 + ["u2", ">u2", "f4", "f4", ">f4", "f2", "f8", "g", "i2", "?", "c8", "S2"]
    dtype = np.dtype(rng.choice(dtypes))
    scale = rng.choice([0, 1, 1, 5, 5, 45])
    spatial_shape = rng.choice([(3 * scale, 4 * scale)] * 6 + [(1, 999), (999, 1), (7,), ()])
    channel_shape = rng.choice([(), (), (), (1,), (3,), (3,), (4,), (2,), (3, 1)])
    shape = spatial_shape + channel_shape
    array = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    change_layout = rng.choice([np.asarray, np.flip, np.asfortranarray, np.ma.array, np.transpose, np.ndarray.tolist])
    return change_layout(array)


@pytest.mark.filterwarnings("error")
def test_fuzzed_frame_is_rejected_or_converted_to_bgr():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(5 * FUZZ_CASE_COUNT):
        array = generate_random_array(rng)
        try:
            frame = limit_image_size(validate_image(array), 64)
        except BadInput:
            outcomes["rejected"] += 1
        else:
            assert frame.dtype == np.uint8
            assert frame.shape[2:] == (3,)
            outcomes["accepted"] += 1
    assert outcomes.keys() == {"accepted", "rejected"}


@pytest.mark.filterwarnings("error")
def test_fuzzed_depth_is_rejected_or_converted_to_meters():
    rng = random.Random(0)
    outcomes = Counter()
    for _ in range(5 * FUZZ_CASE_COUNT):
        depth = generate_random_array(rng)
        intrinsics = generate_random_array(rng) if rng.random() < 1 / 6 else INTRINSICS
        distortion = generate_random_array(rng) if rng.random() < 1 / 6 else None
        try:
            meters = build_depth(depth, (320, 240), intrinsics, distortion, fisheye=rng.random() < 0.2).meters
        except BadInput:
            outcomes["rejected"] += 1
        else:
            assert meters.dtype == np.float16
            assert meters.ndim == 2
            assert ((meters >= 0) & (meters <= MAX_READING_METERS)).all()
            outcomes["accepted"] += 1
    assert outcomes.keys() == {"accepted", "rejected"}


def test_depth_with_invalid_readings_gives_a_finite_position_or_none(mug_recognizer):
    rng = np.random.default_rng(0)
    for _ in range(FUZZ_CASE_COUNT // 50):
        invalid_readings = rng.choice([np.nan, np.inf, -np.inf, 0, -1, 1e-30, 999, 3e38], DEPTH.shape)
        is_invalid = rng.random(DEPTH.shape) < rng.choice([0.1, 0.9, 0.999, 1])
        depth = np.where(is_invalid, invalid_readings, DEPTH).astype(np.float32)
        distortion = rng.normal(0, rng.choice([0.01, 1]), 5)
        detections = mug_recognizer.detect(FRAME, depth=depth, intrinsics=INTRINSICS, distortion=distortion)
        assert detections[0].name == "mug"
        for detection in detections:
            if detection.position is not None:
                assert np.isfinite(detection.position).all()
                assert detection.position[2] > 0


@pytest.mark.filterwarnings("ignore:::PIL")
def test_fuzzed_image_file_is_rejected_or_decoded():
    rng = random.Random(0)
    outcomes = Counter()
    suffixes = (".jpg", ".png", ".bmp", ".tiff", ".ppm")
    valid_files = [cv2.imencode(suffix, FRAME[::10, ::10])[1].tobytes() for suffix in suffixes]
    for _ in range(5 * FUZZ_CASE_COUNT):
        data = bytearray(rng.choice(valid_files))
        for _ in range(rng.choice([1, 2, 6])):
            # Metadata is near the start of a file, or near the end in TIFF.
            data[rng.randrange(-200, 200)] = rng.choice([0, 127, 255, rng.randrange(256)])
        length = rng.choice([len(data), len(data), rng.randrange(len(data))])
        try:
            image = decode_image_bytes(bytes(data[:length]))
        except TooLarge:
            outcomes["too large"] += 1
        except BadInput:
            outcomes["rejected"] += 1
        else:
            assert validate_image(image).shape == image.shape
            outcomes["decoded"] += 1
    assert outcomes.keys() == {"decoded", "rejected", "too large"}
