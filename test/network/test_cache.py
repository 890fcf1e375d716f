"""An interrupted download or export is repeated automatically, and the libraries load in any order."""

import itertools
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from insitu_ros.network.download import REVISION, SHA256, get_backbone_path
from insitu_ros.network.runtime.openvino_import import openvino, ops
from insitu_ros.network.runtime.openvino_runner import OpenVinoRunner, load_cached_graph

WEIGHTS = np.arange(1, 1001, dtype=np.float32)


class Exporter:
    """Builds a small graph, and counts its calls."""

    call_count = 0

    def __call__(self):
        self.call_count += 1
        parameter = ops.parameter([1000], np.float32)
        product = ops.multiply(parameter, ops.constant(WEIGHTS))
        product.output(0).get_tensor().set_names({"product"})
        return openvino.Model([product], [parameter])

    def assert_cached_graph_runs(self):
        assert (OpenVinoRunner(load_cached_graph("key", self))(np.ones(1000, np.float32))["product"] == WEIGHTS).all()


@pytest.mark.parametrize("suffix", ["bin", "xml"])
@pytest.mark.parametrize("kept_fraction", [None, 0, 0.5], ids=["missing", "empty", "half"])
def test_an_interrupted_export_is_repeated_once(tmp_path, monkeypatch, suffix, kept_fraction):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    export = Exporter()
    load_cached_graph("key", export)
    [file] = tmp_path.glob(f"insitu_ros/*.{suffix}")
    if kept_fraction is None:
        file.unlink()
    else:
        os.truncate(file, int(file.stat().st_size * kept_fraction))
    for _ in range(2):
        export.assert_cached_graph_runs()
    assert export.call_count == 2


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "insitu_ros").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Exporter().assert_cached_graph_runs()


class HubHandler(BaseHTTPRequestHandler):
    """Serves the real weights as Hugging Face does. The first download stalls halfway."""

    def do_HEAD(self):
        if not self.path.endswith(".safetensors"):
            return self.send_error(404)
        self.send_response(200)
        for header in {"X-Repo-Commit": REVISION, "ETag": SHA256, "Content-Length": len(self.server.data)}.items():
            self.send_header(*header)
        return self.end_headers()

    def do_GET(self):
        if not self.path.endswith(".safetensors"):
            return self.send_error(404)
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").partition("-")[0])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(self.server.data) - start)
        self.end_headers()
        if self.server.halfway.is_set():
            return self.wfile.write(self.server.data[start:])
        self.wfile.write(self.server.data[: len(self.server.data) // 2])
        self.server.halfway.set()
        return self.rfile.read()

    def log_request(self, *_):
        self.server.request_count += 1


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.data = get_backbone_path().read_bytes()
        server.halfway = threading.Event()
        server.request_count = 0
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.integration
def test_an_interrupted_download_is_repeated_and_then_cached(hub, tmp_path):
    command = [
        sys.executable,
        "-c",
        "from insitu_ros.network.download import get_backbone_path; print(get_backbone_path())",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}

    def fetch_backbone():
        path = Path(subprocess.check_output(command, env=env, text=True, timeout=600).strip())
        assert path.is_relative_to(tmp_path)
        is_intact = path.read_bytes() == hub.data
        assert is_intact
        return path

    with subprocess.Popen(command, env=env) as first:
        stalled = hub.halfway.wait(300)
        first.kill()
    assert stalled
    os.truncate(fetch_backbone(), 1000)  # as a power cut may leave it
    fetch_backbone()
    request_count = hub.request_count
    fetch_backbone()
    assert hub.request_count == request_count


LIBRARY_CALLS = {
    "faiss": "import faiss; flat = faiss.IndexFlatIP(64); flat.add(rows); assert flat.search(rows, 1)[0].min() == 64",
    "torch": "import torch; assert (torch.tensor(rows) @ torch.tensor(rows).T).min() == 64",
    "openvino": (
        "from insitu_ros.network.runtime.openvino_import import openvino, ops; x = ops.parameter([500, 64]);"
        "graph = openvino.Model([ops.matmul(x, x, False, True)], [x]);"
        "assert openvino.Core().compile_model(graph, 'CPU')(rows)[0].min() == 64"
    ),
}


@pytest.mark.integration
@pytest.mark.parametrize("order", list(itertools.permutations(LIBRARY_CALLS)), ids=" ".join)
def test_the_thread_pools_start_in_any_order(order):
    program = "\n".join(["import numpy; rows = numpy.ones((500, 64), 'float32')", *map(LIBRARY_CALLS.get, order * 2)])
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600, env=os.environ | {"OMP_NUM_THREADS": "2"})
