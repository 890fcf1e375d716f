import pytest

from insitu_ros.errors import BadInput
from insitu_train import runtime


def create_file(path):
    path.write_text("content")


def create_directory(path):
    path.mkdir()
    create_file(path / "file")


@pytest.mark.parametrize("create_entry", [create_file, create_directory])
def test_an_atomic_write_is_visible_only_after_it_succeeds(create_entry, tmp_path):
    path = tmp_path / "parent" / "result"
    with pytest.raises(KeyboardInterrupt), runtime.write_atomically(path) as temporary_path:
        create_entry(temporary_path)
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == []

    with runtime.write_atomically(path) as temporary_path:
        create_entry(temporary_path)
        assert not path.exists()
    assert list(path.parent.iterdir()) == [path]


def test_fp16_is_rejected_without_a_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "HAS_GPU", False)
    with pytest.raises(BadInput, match="fp16 needs a GPU"):
        runtime.create_accelerator("fp16")
