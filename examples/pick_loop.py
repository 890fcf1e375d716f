"""Pick objects by name: `python examples/pick_loop.py "red mug" "soup can"`, while the nodes run with depth."""

import argparse

from insitu_ros.errors import NoSuchObject
from insitu_ros.records import Detection
from insitu_ros.ros.client import Client
from insitu_ros.ros.errors import Ambiguous, NotSeen

LOCATE_TIMEOUT_SECONDS = 5.0


def grasp_object(detection: Detection, frame_id: str) -> None:
    """Replace this with the arm's code. `detection.extent` and `detection.orientation` give the gripper's rotation."""
    assert detection.position
    x, y, z = detection.position
    print(f"Picking {detection.name} at {x:.3f} {y:.3f} {z:.3f} in {frame_id}")


def pick_object(client: Client, name: str) -> None:
    try:
        sighting = client.locate(name, LOCATE_TIMEOUT_SECONDS)
    except NoSuchObject:
        input(f"{name} is not taught. Hold it up to the camera, press Enter, and turn it slowly. ")
        print(client.learn(name).message)
        input("Put it down, and press Enter. ")
        sighting = client.locate(name, LOCATE_TIMEOUT_SECONDS)
    detections = [detection for detection in sighting.detections if detection.position]
    if detections:
        grasp_object(detections[0], sighting.frame_id)
    else:
        print(f"{name} is in view, but has no depth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--namespace", default="")
    arguments = parser.parse_args()
    with Client(arguments.namespace) as client:
        for name in arguments.names:
            try:
                pick_object(client, name)
            except (NotSeen, Ambiguous) as error:
                print(f"Skipping {name}: {error}")


if __name__ == "__main__":
    main()
