"""`insitu learn`. The `cli_memory_path` fixture also runs it, on a video and on photos with `--box`."""


def test_similar_taught_object_is_reported(run_insitu, media_directory, memory_option):
    output = run_insitu("learn", "the same mug", media_directory / "mug.mp4", "--json", memory_option)
    [lesson] = output.parse_json_lines()
    assert lesson["name"] == "the same mug"
    assert lesson["kind"] == "taught"
    assert lesson["looks_like"] == "red mug"
