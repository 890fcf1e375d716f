import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.integration

# Rounding differs between CPUs, and may move an integer by one step.
TOLERANCES = {"patches": 1, "color_histograms": 1, "half_resolution_image": 1, "global_embedding": 1e-3}
DEFAULT_TOLERANCE = 0.02  # about two steps of float16 at the largest logits


def test_the_recording_matches_the_shipped_model(recording):
    """If this fails after a deliberate change, run `record_features.py`."""
    script = runpy.run_path(str(Path(__file__).with_name("record_features.py")))
    current = script["record_features"]()
    assert current.keys() == recording.keys()
    for image, features in current.items():
        assert features.keys() == recording[image].keys()
        for name, array in features.items():
            recorded = recording[image][name]
            assert array.dtype == recorded.dtype
            tolerance = TOLERANCES.get(name, DEFAULT_TOLERANCE)
            np.testing.assert_allclose(array.astype(float), recorded, rtol=0, atol=tolerance, err_msg=f"{image}/{name}")
