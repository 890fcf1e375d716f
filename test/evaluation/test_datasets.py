import copy
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from insitu_ros.errors import BadInput
from insitu_ros.evaluation.annotations import Annotation
from insitu_ros.evaluation.datasets import read_annotated_image, read_labels
from insitu_ros.io.writers import write_photo

NAME = 'tasse à "café"'
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 48}, {"id": 2, "file_name": "b.jpg"}],
    "categories": [{"id": 7, "name": NAME}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 7, "bbox": [4, 5, 20.5, 30], "iscrowd": 0},
        {"id": 2, "image_id": 1, "category_id": 7, "bbox": [30, 5, 10, 10], "iscrowd": 1},
    ],
}
EXPECTED_ANNOTATIONS = [(Annotation(NAME, (4, 5, 20.5, 30)), Annotation(NAME, (30, 5, 10, 10), ignore=True)), ()]
POSES = {"10": [{"obj_id": 5}], "2": [{"obj_id": 5}, {"obj_id": 6}, {"obj_id": 12}]}
VISIBILITIES = {
    "10": [{"bbox_visib": [1, 2, 3, 4], "visib_fract": 1.0}],
    "2": [
        {"bbox_visib": [5, 6, 7, 8], "visib_fract": 0.05},
        {"bbox_visib": [-1, -1, -1, -1], "visib_fract": 0.0},
        {"bbox_visib": [9, 9, 9, 9], "visib_fract": 0.5},
    ],
}


def write_blank_images(directory, *file_names):
    for file_name in file_names:
        write_photo(directory / file_name, np.zeros((48, 64, 3), np.uint8))


def replace_value(document, key_path, value):
    """Return a copy of a JSON document with `value` at a path of keys and indices."""
    document = copy.deepcopy(document)
    parent = document
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = value
    return document


@pytest.fixture
def read_document(tmp_path):
    """A function that reads a COCO document, or its bytes, and its images as `insitu eval` does."""
    write_blank_images(tmp_path, "a.jpg", "b.jpg")
    path = tmp_path / "labels.json"

    def read_annotations(document):
        path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
        images = read_labels(path)
        assert all(read_annotated_image(image).shape == (48, 64, 3) for image in images)
        return [image.objects for image in images]

    return read_annotations


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_is_read_in_any_unicode_encoding_with_crlf(read_document, encoding):
    text = json.dumps(COCO, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert read_document(text.encode(encoding)) == EXPECTED_ANNOTATIONS


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (("annotations", 0, "image_id"), "1"),
        (("annotations", 0, "category_id"), 7.0),
        (("annotations", 0, "bbox"), ["4", "5", "20.5", "30"]),
        (("annotations", 0, "iscrowd"), None),
        (("annotations", 1, "iscrowd"), True),
        (("annotations", 0, "segmentation"), [[1, 2, 3]]),
        (("images", 0, "file_name"), "C:\\Users\\me\\a.jpg"),
        (("images", 0, "file_name"), "../../media/upload/3/a.jpg"),
        (("images", 0, "width"), 64.0),
        (("categories", 0, "name"), unicodedata.normalize("NFD", f" {NAME} ")),
        (("categories", 0, "name"), NAME.replace(" ", "\N{NO-BREAK SPACE}")),
    ],
)
def test_coco_variations_of_annotation_tools_are_accepted(read_document, key_path, value):
    assert read_document(replace_value(COCO, key_path, value)) == EXPECTED_ANNOTATIONS


@pytest.mark.parametrize(
    ("document", "expected_message"),
    [
        (replace_value(COCO, ("annotations", 1, "bbox"), [1, 2, 3]), "at annotations/1/bbox/3: Field required"),
        (replace_value(COCO, ("annotations", 1, "bbox", 0), "1,5"), "at annotations/1/bbox/0: .*number.*'1,5'"),
        (replace_value(COCO, ("annotations", 1, "bbox", 0), float("nan")), "at annotations/1/bbox/0: .*finite"),
        (replace_value(COCO, ("categories", 0, "name"), " "), "not blank"),
        (replace_value(COCO, ("categories", 0, "name"), "mug\0"), "control character"),
        (replace_value(COCO, ("annotations", 1, "bbox", 2), -3), "no positive width"),
        (replace_value(COCO, ("annotations", 1, "bbox"), [40, 30, 60, 45]), "not two corners"),
        (replace_value(COCO, ("annotations", 1, "image_id"), 9), "no image with the id 9"),
        (replace_value(COCO, ("annotations", 1, "category_id"), 0), "no category with the id 0"),
        (
            replace_value(COCO, ("annotations",), [{**COCO["annotations"][0], "bbox": [0.1, 0.1, 0.5, 0.5]}]),
            "normalized boxes",
        ),
        (replace_value(COCO, ("annotations",), []), "no annotated images"),
        (replace_value(COCO, ("images", 1, "id"), 1), "image id 1 2 times"),
        (replace_value(COCO, ("images", 1, "file_name"), "other/a.jpg"), r"image file .*a\.jpg' 2 times"),
        (replace_value(COCO, ("images", 1, "file_name"), "c.jpg"), "'c.jpg' is not in .* --images"),
        (replace_value(COCO, ("images", 0, "width"), 48), "64×48 upright, but was annotated at 48×48"),
        ([], "at the top level"),
        (b'{"images": [],}', "not valid JSON: .*line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (json.dumps(COCO, ensure_ascii=False).encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_coco_is_rejected_with_its_cause(read_document, document, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        read_document(document)


@pytest.mark.parametrize("directory", ["annotations", "annotations/images", "val2017", "images", "images/val2017"])
def test_images_are_found_in_conventional_directories(tmp_path, directory):
    write_blank_images(tmp_path / directory, "a.jpg", "b.jpg")
    (tmp_path / "annotations").mkdir(exist_ok=True)
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(COCO))
    assert read_labels(tmp_path / "annotations/instances_val2017.json")[0].path == tmp_path / directory / "a.jpg"


def write_bop_scene(scene_directory, poses=POSES, visibilities=VISIBILITIES):
    write_blank_images(scene_directory / "rgb", "000002.png", "000010.png")
    (scene_directory / "scene_gt.json").write_text(json.dumps(poses))
    (scene_directory / "scene_gt_info.json").write_text(json.dumps(visibilities))


def test_bop_scene_and_split_are_read_in_id_order(tmp_path):
    write_bop_scene(tmp_path / "000001")
    first, second = read_labels(tmp_path)
    assert read_labels(tmp_path / "000001") == [first, second]
    assert (first.path.name, second.path.name) == ("000002.png", "000010.png")
    assert first.objects == (
        Annotation("obj_000005", (5, 6, 7, 8), ignore=True, visible_fraction=0.05),
        Annotation("obj_000012", (9, 9, 9, 9), ignore=False, visible_fraction=0.5),
    )


def test_inconsistent_bop_files_are_rejected(tmp_path):
    write_bop_scene(tmp_path, visibilities={**VISIBILITIES, "10": []})
    with pytest.raises(BadInput, match="disagree on the objects in image 10"):
        read_labels(tmp_path)


def test_subdirectory_names_are_image_level_labels(tmp_path):
    write_blank_images(
        tmp_path, f"{unicodedata.normalize('NFD', NAME)}/1.JPG", "box/2.png", ".thumbnails/1.jpg", "stray.jpg"
    )
    (tmp_path / "notes.json").write_text("{}")
    assert [image.objects for image in read_labels(tmp_path)] == [
        (Annotation("box", None),),
        (Annotation(NAME, None),),
    ]


def list_key_paths(value, prefix=()):
    """List the path of keys and indices to every value nested in a JSON document."""
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return []
    key_paths = []
    for key, child in children:
        key_paths.append((*prefix, key))
        key_paths.extend(list_key_paths(child, (*prefix, key)))
    return key_paths


JSON_SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8) | st.just("x" * 5000)
)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.text(max_size=3), children, max_size=2),
    max_leaves=4,
)
fuzz_settings = settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def assert_valid_or_rejected(read_annotations):
    """Expect finite boxes of positive size, or `BadInput` with an explanation."""
    try:
        annotations_by_image = read_annotations()
    except BadInput as error:
        assert len(str(error)) > 20
        return
    for annotations in annotations_by_image:
        for annotation in annotations:
            assert np.isfinite(annotation.box).all()
            assert min(annotation.box[2:]) > 0


@fuzz_settings
@given(st.sampled_from(list_key_paths(COCO)), JSON_VALUES)
def test_fuzzed_coco_value_is_read_or_rejected(read_document, key_path, value):
    assert_valid_or_rejected(lambda: read_document(replace_value(COCO, key_path, value)))


@fuzz_settings
@given(st.integers(0, 360), st.integers(0, 4), st.binary(max_size=4))
def test_fuzzed_coco_bytes_are_read_or_rejected(read_document, start, length, replacement):
    data = json.dumps(COCO).encode()
    assert_valid_or_rejected(lambda: read_document(data[:start] + replacement + data[start + length :]))


@fuzz_settings
@given(st.sampled_from(list_key_paths([POSES, VISIBILITIES])), JSON_VALUES)
def test_fuzzed_bop_value_is_read_or_rejected(tmp_path, key_path, value):
    write_bop_scene(tmp_path, *replace_value([POSES, VISIBILITIES], key_path, value))
    assert_valid_or_rejected(lambda: [image.objects for image in read_labels(tmp_path)])
