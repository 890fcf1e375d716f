"""Start the three nodes. Every setting is an argument: `ros2 launch insitu_ros bringup.launch.py --show-args`."""

from pathlib import Path

from ament_index_python import get_package_share_directory
from launch import LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction, Shutdown
from launch_ros.actions import Node
from launch_ros.substitutions import ExecutableInPackage

from insitu_ros.ros.startup.launch_arguments import list_launch_arguments, parse_launch_arguments

PACKAGE = "insitu_ros"
RESPAWN_DELAY_SECONDS = 2.0  # limits the restart rate of a node that fails at startup


def generate_launch_description() -> LaunchDescription:
    declarations = [
        DeclareLaunchArgument(argument.name, default_value=argument.default, description=argument.description)
        for argument in list_launch_arguments()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=create_processes)])


def create_processes(context: LaunchContext) -> list[ExecuteProcess]:
    options = parse_launch_arguments(context.launch_configurations)
    if options.is_separate:
        exit_policy = {"respawn": True, "respawn_delay": RESPAWN_DELAY_SECONDS}
    else:
        exit_policy = {"on_exit": Shutdown()}
    processes = [
        Node(
            package=PACKAGE,
            executable=executable,
            namespace=options.namespace,
            arguments=options.node_arguments,
            parameters=options.node_parameters,
            output="screen",
            **exit_policy,
        )
        for executable in options.executables
    ]
    if options.console_arguments is not None:
        command = [ExecutableInPackage("insitu", PACKAGE), *options.console_arguments]
        processes.append(ExecuteProcess(cmd=command, output="screen"))
    if options.rviz_arguments is not None:
        layout_path = Path(get_package_share_directory(PACKAGE), "config", "insitu.rviz")
        processes.append(
            Node(
                package="rviz2",
                executable="rviz2",
                namespace=options.namespace,
                arguments=["-d", str(layout_path), *options.rviz_arguments],
                parameters=options.rviz_parameters,
            )
        )
    return processes
