"""An in-process runner of `insitu`, and the files that a user would pass to it."""

import json
import shutil
import signal
from dataclasses import dataclass

import pytest

from insitu_ros.cli.main import main
from insitu_ros.io.writers import Recording, write_photo
from insitu_ros.simulation.scenes import Clutter, Demonstration

VIDEO_FPS = 10


@dataclass(frozen=True)
class CommandOutput:
    stdout: str
    stderr: str

    def parse_json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]


def call_main(*arguments):
    """Return the exit status of `insitu ARGUMENTS`, and restore the SIGTERM handler that it replaces."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as error:
        return error.code
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def write_video(path, shots):
    with Recording(path, VIDEO_FPS) as video:
        for shot in shots:
            video.write(shot.image)


def write_photos(directory, shots):
    for index, shot in enumerate(shots):
        write_photo(directory / f"{index}.jpg", shot.image)


@pytest.fixture
def run_insitu(capsys):
    """A function that runs a command in this process, asserts its exit status, and returns its output."""

    def run_command(*arguments, expected_status=0):
        capsys.readouterr()
        status = call_main(*arguments)
        output = CommandOutput(*capsys.readouterr())
        assert status == expected_status, output.stderr
        return output

    return run_command


@pytest.fixture(scope="session")
def table_shots():
    """The frames of table.mp4: a mug, a cereal box, a duck and a can, from a moving camera."""
    return list(Clutter().film(1.5, VIDEO_FPS))


@pytest.fixture(scope="session")
def media_directory(tmp_path_factory, table_shots):
    """Contains mug.mp4, table.mp4, and three photos of the table in table/."""
    directory = tmp_path_factory.mktemp("media")
    write_video(directory / "mug.mp4", Demonstration("red mug").film(3, VIDEO_FPS))
    write_video(directory / "table.mp4", table_shots)
    write_photos(directory / "table", table_shots[::5])
    return directory


@pytest.fixture(scope="session")
def cli_memory_path(encoder, demonstrations, media_directory, tmp_path_factory):
    """A memory that `insitu learn` taught: the mug from a video, and the cereal box from photos and a box."""
    directory = tmp_path_factory.mktemp("cli_memory")
    path = directory / "objects.db"
    shots = demonstrations["cereal box"]
    write_photos(directory / "photos", shots)
    first_box = ",".join(map(str, shots[0].ground_truth[0].box))
    assert call_main("learn", "red mug", media_directory / "mug.mp4", "--memory", path) == 0
    assert call_main("learn", "cereal box", directory / "photos", "--box", first_box, "--memory", path) == 0
    return path


@pytest.fixture
def memory_option(cli_memory_path, tmp_path):
    """`--memory` with a private copy of that memory."""
    return f"--memory={shutil.copy(cli_memory_path, tmp_path / 'objects.db')}"
