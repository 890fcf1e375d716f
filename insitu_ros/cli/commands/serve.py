"""`insitu serve` and `insitu console`. Each imports its own libraries, since neither needs the other's."""

from argparse import Namespace

from insitu_ros.cli.options import get_setting_overrides

SERVICE_DISCOVERY_TIMEOUT_SECONDS = 1.0  # short, so that the page promptly reports nodes that are not running


def run_serve(args: Namespace) -> None:
    from insitu_ros.ros.startup import bringup

    namespace_remapping = ["-r", f"__ns:=/{args.namespace.strip('/')}"] if args.namespace else []
    bringup.serve(
        get_setting_overrides(args),
        image=args.image,
        depth=args.depth,
        camera_info=args.camera_info,
        ros_args=[*namespace_remapping, *args.ros_args],
    )


def run_console(args: Namespace) -> None:
    from insitu_ros.console.server import run_server
    from insitu_ros.ros.client import Client

    with Client(args.namespace, timeout=SERVICE_DISCOVERY_TIMEOUT_SECONDS) as client:
        run_server(client, args.host, args.port)
