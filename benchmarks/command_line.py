"""Times whole `insitu` commands, including startup, on simulated videos. Prints the seconds as JSON."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from insitu_ros.io.writers import Recording, write_photo
from insitu_ros.simulation.scenes import OBJECTS, Clutter, Demonstration, Scene

VIDEO_SECONDS = 3
VIDEO_FPS = 30
# They run in this order on one memory, and later ones depend on earlier ones.
COMMANDS = (
    "learn mug mug.mp4",
    "list",
    "detect table.jpg",
    "detect table.mp4",
    "detect table.mp4 --output drawn.mp4",
    "discover table.mp4",
    "export objects.zip",
    "rename mug cup",
    "forget cup",
    "import objects.zip",
)


def time_command(arguments: str, working_directory: Path) -> float:
    command = [sys.executable, "-m", "insitu_ros.cli", *arguments.split()]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=working_directory, check=True, capture_output=True)
    return round(time.perf_counter() - start_time, 2)


def write_video(path: Path, scene: Scene) -> None:
    with Recording(path, VIDEO_FPS) as video:
        for shot in scene.film(VIDEO_SECONDS, VIDEO_FPS):
            video.write(shot.image)


def main() -> None:
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table_scene = Clutter(OBJECTS)
        write_video(directory / "mug.mp4", Demonstration(OBJECTS[0]))
        write_video(directory / "table.mp4", table_scene)
        write_photo(directory / "table.jpg", table_scene.shoot(VIDEO_SECONDS - 1 / VIDEO_FPS).image)
        # Fills the cache of the exported model. With --discovery, `detect` accepts a memory that does not exist yet.
        time_command("detect table.jpg --discovery --memory=warmup.db", directory)
        seconds_by_command = {"--help": time_command("--help", directory)}
        for command in COMMANDS:
            seconds_by_command[command] = time_command(f"{command} --memory=objects.db", directory)
    print(json.dumps(seconds_by_command, indent=2))


if __name__ == "__main__":
    main()
