"""Generates parameters.md from `Config`."""

from dataclasses import fields
from pathlib import Path

from insitu_ros.config import Config

INTRODUCTION = """# Parameters

Each is a ROS parameter and launch argument (`min_score:=0.7`), a command-line option (`--min-score 0.7`) and a keyword
of `Recognizer`. A live one can be changed with `ros2 param set` while the nodes run. [ROS 2](ros.md) has the topics and
the other launch arguments. `docs/write_parameters.py` generates this page.

| Name | Default | Allowed | Nodes | Live | Description |
|---|---|---|---|---|---|
"""


def render_page() -> str:
    text = INTRODUCTION
    for setting in fields(Config):
        rules = setting.metadata
        default = str(setting.default).lower()
        allowed = ", ".join(rules.get("choices", ())) or " to ".join(map(str, rules.get("range", ())))
        nodes = ", ".join(rules["nodes"])
        live = "yes" if rules.get("live") else ""
        text += f"| `{setting.name}` | {default} | {allowed} | {nodes} | {live} | {rules['description']} |\n"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("parameters.md").write_text(render_page(), encoding="utf-8")
