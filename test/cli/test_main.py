import os
import subprocess
import sys
from dataclasses import fields

import pytest

from insitu_ros.cli.options import format_flag, get_setting_overrides
from insitu_ros.cli.parser import parse_arguments
from insitu_ros.cli.tables import format_table
from insitu_ros.config import Config

SLOW_MODULES = {"torch", "openvino", "faiss", "scipy", "rclpy", "aiohttp", "rosbags"}


@pytest.mark.parametrize(
    ("argument", "forbidden_modules"), [("--help", SLOW_MODULES | {"numpy", "cv2"}), ("list", SLOW_MODULES)]
)
def test_help_and_list_import_no_slow_module(argument, forbidden_modules, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "insitu_ros.cli", argument]
    environment = {**os.environ, "XDG_DATA_HOME": tmp_path}
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & forbidden_modules
    assert not list(tmp_path.iterdir())


def test_serve_has_an_option_for_every_setting(run_insitu):
    help_text = run_insitu("serve", "--help").stdout
    for field in fields(Config):
        assert format_flag(field.name) in help_text


def test_serve_separates_settings_from_ros_arguments():
    args = parse_arguments(["serve", "--no-discovery", "--gamma", "0.5", "--ros-args", "-p", "delta:=3"])
    assert get_setting_overrides(args) == {"discovery": False, "gamma": 0.5}
    assert args.ros_args == ["-p", "delta:=3"]


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["learn", "mug", "gone.mp4"], 1, "insitu: There is no file or directory gone.mp4.\n"),
        (["learn", "mug", "a.mp4", "--box", "1,2,3"], 2, "X,Y,WIDTH,HEIGHT"),
        (["learn", "mug", "a.mp4", "--duration", "nan"], 2, "must be more than 0"),
        (["learn", "mug", "a.mp4", "--start", "soon"], 2, "--start: must be a number, not 'soon'"),
        (["console", "--port", "http"], 2, "--port: must be an integer, not 'http'"),
        (["detect", "a.mp4", "--min-score", "50"], 1, "min_score must be from 0.0 to 1.0"),
        (["list", "--memory", "typo.db"], 1, "There is no memory at typo.db"),
        (["detect", "a.mp4", "--memory", "typo.db"], 1, "There is no memory at typo.db"),
        (["import", "gone.insitu", "--memory", "new.db"], 1, "gone.insitu"),
        (["discover", "a.mp4", "--sheet", "sheet.pdf"], 1, "does not have an image extension"),
    ],
)
def test_bad_arguments_are_reported_and_create_no_file(
    run_insitu, tmp_path, monkeypatch, arguments, expected_status, expected_message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert expected_message in run_insitu(*arguments, expected_status=expected_status).stderr
    assert not list(tmp_path.iterdir())


def test_table_columns_align_with_double_width_characters():
    assert format_table(("NAME", "N"), [("杯子", 1), ("café", 100)]) == "NAME    N\n杯子    1\ncafé  100"
