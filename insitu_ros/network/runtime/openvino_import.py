"""OpenVINO, imported with its telemetry off. Import it from here alone."""

import sys

# OpenVINO sends telemetry on import unless its telemetry package is missing, so block that import.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

__all__ = ["openvino", "ops"]
