import json

from insitu_ros.io.photos import read_photo
from insitu_ros.io.writers import write_photo
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration


def write_coco_dataset(shots, directory, label_prefix=""):
    """Write the shots' images and their COCO file, and return the path of that file."""
    for index, shot in enumerate(shots):
        write_photo(directory / f"{index}.jpg", shot.image)
    dataset = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(len(shots))],
        "categories": [{"id": index, "name": label_prefix + name} for index, name in enumerate(OBJECTS)],
        "annotations": [
            {"image_id": index, "category_id": OBJECTS.index(instance.name), "bbox": instance.box}
            for index, shot in enumerate(shots)
            for instance in shot.ground_truth
        ],
    }
    labels_path = directory / "labels.json"
    labels_path.write_text(json.dumps(dataset))
    return labels_path


def test_coco_dataset_is_reported_as_json_and_as_text(run_insitu, table_shots, memory_option, tmp_path):
    labels_path = write_coco_dataset(table_shots[::7], tmp_path)
    [report] = run_insitu("eval", labels_path, "--json", memory_option).parse_json_lines()
    assert report["overall"]["labelled"] == 6
    for metric in ("ap50", "precision", "recall"):
        assert report["overall"][metric] > 0.8
    assert report["untaught"] == ["rubber duck", "soup can"]

    text = run_insitu("eval", labels_path, memory_option).stdout
    assert "Confusion" in text
    [overall_row] = [line for line in text.splitlines() if line.startswith("(all)")]
    assert f"{100 * report['overall']['ap']:.1f}" in overall_row


def test_labels_that_match_no_name_require_an_alias(run_insitu, table_shots, memory_option, tmp_path):
    labels_path = write_coco_dataset(table_shots[:1], tmp_path, label_prefix="my ")
    assert "--alias LABEL=NAME" in run_insitu("eval", labels_path, memory_option, expected_status=1).stderr
    output = run_insitu("eval", labels_path, "--alias", "my red mug=red mug", "--json", memory_option)
    [report] = output.parse_json_lines()
    assert report["objects"]["red mug"]["recall"] == 1


def test_directory_per_object_is_classified_on_held_out_photos(run_insitu, memory_option, tmp_path):
    """The photos have another background than the demonstrations, and viewpoints between those of their frames."""
    stamps = [0.25, 0.75, 1.25, 1.75, 2.25, 2.75]
    for name, is_held in [("red mug", True), ("cereal box", False)]:
        scene = Demonstration(name, held=is_held, seed=7)
        for index, stamp in enumerate(stamps):
            write_photo(tmp_path / "labels" / name / f"{index}.jpg", scene.shoot(stamp).image)
    [report] = run_insitu("eval", tmp_path / "labels", "--json", memory_option).parse_json_lines()
    for name in ("red mug", "cereal box"):
        metrics = report["objects"][name]
        assert metrics["labelled"] == len(stamps)
        assert metrics["recall"] > 0.8
        assert metrics["precision"] == 1


def test_discovered_objects_are_drawn_and_evaluated(run_insitu, memory_option, tmp_path):
    names = ["red mug", "rubber duck", "soup can"]
    shots = []
    for index in range(18):
        rotated_names = [names[(index + offset) % len(names)] for offset in range(len(names))]
        shots.append(Clutter(rotated_names, seed=index).shoot(index))
    labels_path = write_coco_dataset(shots, tmp_path / "photos")
    sheet_path = tmp_path / "sheet.jpg"

    output = run_insitu("discover", tmp_path / "photos", "--sheet", sheet_path, "--json", memory_option)
    assert [entry["kind"] for entry in output.parse_json_lines()] == ["discovered", "discovered"]
    assert read_photo(sheet_path).std() > 20  # not blank

    [report] = run_insitu("eval", labels_path, "--json", memory_option).parse_json_lines()
    assert report["discovery"]["objects"] == 2
    assert report["discovery"]["area"] > 0.7
