import pytest
from threadpoolctl import threadpool_info

from insitu_ros.imaging.boxes import compute_iou, xywh_to_xyxy
from insitu_ros.io.open_source import open_source
from insitu_ros.recognizer import Recognizer

WARMUP_FRAME_COUNT = 5  # a track takes several frames to gain its name
MIN_IOU = 0.5


def list_correct_names(line, shot):
    """Return the names in a JSON line whose boxes match the shot's ground truth."""
    expected_boxes = {instance.name: xywh_to_xyxy(instance.box) for instance in shot.ground_truth}
    return sorted(
        detection["name"]
        for detection in line["detections"]
        if detection["name"]
        and compute_iou(xywh_to_xyxy(detection["box"]), expected_boxes[detection["name"]]) >= MIN_IOU
    )


def test_video_is_tracked_and_annotated(run_insitu, media_directory, table_shots, memory_option, tmp_path):
    output_path = tmp_path / "annotated.mp4"
    output = run_insitu("detect", media_directory / "table.mp4", "--json", "--output", output_path, memory_option)
    lines = output.parse_json_lines()
    assert [line["stamp"] for line in lines] == pytest.approx([shot.stamp for shot in table_shots])
    for line, shot in zip(lines[WARMUP_FRAME_COUNT:], table_shots[WARMUP_FRAME_COUNT:]):
        assert list_correct_names(line, shot) == ["cereal box", "red mug"]
    track_ids = {detection["track_id"] for line in lines for detection in line["detections"] if detection["name"]}
    assert len(track_ids) == 2
    assert len(list(open_source(output_path))) == len(table_shots)


def test_photos_are_processed_independently(run_insitu, media_directory, memory_option, tmp_path):
    output = run_insitu("detect", media_directory / "table", "--output", tmp_path / "annotated", memory_option)
    lines = output.stdout.splitlines()
    assert len(lines) == 3
    for index, line in enumerate(lines):
        assert f"{index}.jpg: " in line
        assert "red mug" in line
    assert open_source(tmp_path / "annotated").count == 3


def test_start_and_duration_trim_a_video(run_insitu, media_directory, memory_option):
    video_path = media_directory / "table.mp4"
    output = run_insitu("detect", video_path, "--start", 0.5, "--duration", 0.3, "--json", memory_option)
    assert [line["stamp"] for line in output.parse_json_lines()] == pytest.approx([0.5, 0.6, 0.7])


@pytest.mark.parametrize("source_name", ["table.mp4", "table"])
def test_output_never_overwrites_the_source(run_insitu, media_directory, memory_option, source_name):
    source_path = media_directory / source_name
    output = run_insitu("detect", source_path, "--output", source_path, memory_option, expected_status=1)
    assert "overwrite the source" in output.stderr


def test_blas_is_single_threaded_during_a_command(run_insitu, media_directory, memory_option, monkeypatch):
    def get_blas_thread_counts():
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    def record_thread_counts(recognizer, image):
        counts_during_command.extend(get_blas_thread_counts())
        return []

    counts_during_command = []
    initial_counts = get_blas_thread_counts()
    monkeypatch.setattr(Recognizer, "detect", record_thread_counts)
    run_insitu("detect", media_directory / "table/0.jpg", memory_option)
    assert set(counts_during_command) == {1}
    assert get_blas_thread_counts() == initial_counts
