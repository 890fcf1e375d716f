import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from synthetic_images import draw_object
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from insitu_ros.config import Config
from insitu_ros.encoder.encoder import Encoder
from insitu_ros.errors import ModelError
from insitu_ros.imaging.images import resize_image
from insitu_ros.io.photos import read_photo
from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.network.download import get_backbone_path
from insitu_ros.recognizer import Recognizer
from insitu_train.cli import main
from insitu_train.config import METHOD_NAMES, TrainingConfig
from insitu_train.experiments import workspace as workspace_module
from insitu_train.experiments.backbones import load_pretrained_backbone
from insitu_train.experiments.train import EmbeddingModel, train_model
from insitu_train.experiments.workspace import Workspace

SMALL_SETTINGS = {"side": 28, "dimensions": 16, "batch": 24}
SMALL_OPTIONS = [f"--{name}={value}" for name, value in SMALL_SETTINGS.items()]
SINGLE_THREAD_ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def read_logged_losses(run_directory):
    """Return the loss by epoch."""
    events = EventAccumulator(str(run_directory / "logs")).Reload().Scalars("loss")
    return {event.step: event.value for event in events}


def read_head_weight(model_directory):
    return load_file(model_directory / "weights.safetensors")["head.weight"]


@pytest.fixture(scope="module")
def workspace(data_directory, cache_directory, tmp_path_factory):
    return Workspace(data_directory, tmp_path_factory.mktemp("run"), TrainingConfig(**SMALL_SETTINGS), cache_directory)


@pytest.fixture
def build_train_command(data_directory, cache_directory):
    def build_command(output_directory, *options):
        paths = [str(data_directory), f"--output={output_directory}", f"--cache={cache_directory}"]
        return ["train", *paths, *SMALL_OPTIONS, *options]

    return build_command


@pytest.mark.parametrize("method_name", METHOD_NAMES)
def test_every_method_reduces_its_loss(workspace, method_name, tmp_path):
    learning_rate = 0.1 if method_name in ("contrastive", "triplet") else 0.001  # these two have small gradients
    config = TrainingConfig(**SMALL_SETTINGS, method=method_name, epochs=8, draws=1, learning_rate=learning_rate)
    EmbeddingModel(workspace, np.arange(workspace.dataset.frame_count), config).run_training(tmp_path)
    losses = read_logged_losses(tmp_path)
    assert list(losses) == list(range(1, 9))
    assert losses[8] < 0.9 * losses[1]


def test_the_seed_determines_the_weights_with_or_without_cached_features(workspace, tmp_path):
    def train_head_weight(seed, run_name):
        config = TrainingConfig(**SMALL_SETTINGS, epochs=2, seed=seed, augment=True)
        model = EmbeddingModel(workspace, np.arange(24), config)
        model.run_training(tmp_path / run_name)
        return model.head.weight

    weight = train_head_weight(0, "uncached")
    assert torch.equal(weight, train_head_weight(0, "cached"))
    assert not torch.equal(weight, train_head_weight(1, "other seed"))


def test_only_a_missing_shard_is_recomputed_and_it_is_identical(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace_module, "FRAMES_PER_SHARD", 4)
    workspace = Workspace(data_directory, tmp_path, TrainingConfig(**SMALL_SETTINGS))
    frame_indices = np.arange(10)
    features = workspace.load_features(frame_indices, augment=True)
    deleted_shard, *other_shards = tmp_path.glob("cache/*.features")
    assert len(other_shards) == 2
    deleted_shard.unlink()
    inodes = [path.stat().st_ino for path in other_shards]
    assert torch.equal(workspace.load_features(frame_indices, augment=True), features)
    assert [path.stat().st_ino for path in other_shards] == inodes
    assert not torch.equal(workspace.load_features(frame_indices, augment=True, variant_index=1), features)


@pytest.mark.parametrize(("backbone", "method_name"), [("dinov2", "invariance"), ("resnet50", "s-rae")])
def test_fine_tuning_changes_every_layer_of_the_backbone(data_directory, tmp_path, backbone, method_name):
    config = TrainingConfig(
        backbone, side=28, every=6, method=method_name, fine_tune=True, augment=True, epochs=1, batch=8
    )
    train_model(data_directory, tmp_path, config)
    trained_weights = Checkpoint.read(str(tmp_path)).get_weights_by_prefix("backbone.")
    for name, pretrained_weight in load_pretrained_backbone(backbone).named_parameters():
        if pretrained_weight.ndim > 1:
            assert not np.array_equal(trained_weights[name], pretrained_weight.detach()), name
            assert np.isfinite(trained_weights[name]).all()


def test_a_fine_tuning_checkpoint_loads_with_the_released_weight_keys(workspace, tmp_path):
    config = TrainingConfig(**SMALL_SETTINGS, method="contrastive", fine_tune=True)  # this method has no weights
    model = EmbeddingModel(workspace, np.arange(24), config)
    expected_token = torch.nn.init.normal_(model.backbone.body.cls_token).detach().clone()
    model.export_model(tmp_path)
    stored_weights = load_file(tmp_path / "weights.safetensors")
    assert "backbone.body.summary" in stored_weights
    torch.nn.init.zeros_(model.backbone.body.cls_token)
    model.load_state_dict(stored_weights)
    assert torch.equal(model.backbone.body.cls_token, expected_token)


def test_the_recognizer_classifies_unseen_images_with_each_model_and_re_embeds_its_memory(
    data_directory, cache_directory, tmp_path
):
    rng = np.random.default_rng(1)
    side = 70
    labels = range(3)
    # Larger than the network's input, like camera frames. At the input size, the JPEG artifacts of a stored keyframe
    # change its embedding as much as a different object does.
    image_side = 4 * side
    teaching_images = {str(label): [draw_object(label, rng, image_side) for _ in range(4)] for label in labels}
    test_samples = [(str(label), draw_object(label, rng, image_side)) for label in labels for _ in range(4)]
    first_frame = resize_image(read_photo(data_directory / "a $x^$/take0/0.png"), (side, side))

    for backbone in ("dinov2", "resnet50"):
        model_directory = tmp_path / backbone
        config = TrainingConfig(backbone, side=side, every=3, batch=24, epochs=10)
        model = train_model(data_directory, model_directory, config, cache_directory)
        encoder = Encoder(Config.of(model=model_directory))  # the recognizer below reuses its compiled graph
        [features] = encoder.embed_images([first_frame])
        [expected_embedding] = model.embed_frames(np.array([0])).numpy()
        assert features["global_embedding"] @ expected_embedding > 0.999

        with Recognizer(memory=tmp_path / "objects.db", model=model_directory) as recognizer:
            if backbone == "dinov2":  # the second model must re-embed these keyframes
                for name, images in teaching_images.items():
                    recognizer.learn(name, images)
            correct_count = sum(recognizer.classify(image, min_score=0).name == name for name, image in test_samples)
            assert correct_count >= 11, backbone  # of 12; chance gives 4
            with pytest.raises(ModelError, match="only embeds whole frames"):
                recognizer.detect(first_frame)


def test_a_killed_run_ends_with_the_weights_of_an_uninterrupted_one(build_train_command, tmp_path, capsys):
    reference_directory = tmp_path / "uninterrupted"
    killed_directory = tmp_path / "killed"
    assert main(build_train_command(reference_directory, "--epochs=8")) == 0

    command = build_train_command(killed_directory, "--epochs=100000")  # cannot finish before it is killed
    with subprocess.Popen([sys.executable, "-m", "insitu_train", *command], env=SINGLE_THREAD_ENVIRONMENT) as process:
        while process.poll() is None and not (killed_directory / "checkpoints/1").exists():
            time.sleep(0.01)
        process.kill()
    assert not (killed_directory / "weights.safetensors").exists()
    time.sleep(1)  # TensorBoard orders event files by a creation time in whole seconds

    assert main(build_train_command(killed_directory, "--epochs=8")) == 0
    assert "after epoch 1 of 8" in capsys.readouterr().out
    assert torch.equal(read_head_weight(killed_directory), read_head_weight(reference_directory))
    assert read_logged_losses(killed_directory) == read_logged_losses(reference_directory)
    assert [path.name for path in killed_directory.glob("checkpoints/*")] == ["8"]


def test_two_processes_under_torchrun_train_one_model_in_mixed_precision(data_directory, tmp_path):
    # torchrun's store listens on every interface, so it runs in a network namespace that has only loopback.
    isolate_network = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolate_network, "true"]).returncode != 0:
        pytest.skip("needs a network namespace: unshare, and ip from iproute2")
    get_backbone_path()  # downloads the weights, which is impossible inside the namespace
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["train", data_directory, f"--output={tmp_path}", "--epochs=8", "--precision=bf16", *SMALL_OPTIONS]
    result = subprocess.run(
        [*isolate_network, *torchrun, "-m", "insitu_train", *arguments],
        env={**SINGLE_THREAD_ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote the model") == 1
    checkpoint_directory = tmp_path / "checkpoints/8"
    assert len(list(checkpoint_directory.glob("random_states_*"))) == 2
    losses = read_logged_losses(tmp_path)
    assert losses[8] < losses[1] / 2
    assert torch.equal(read_head_weight(tmp_path), load_file(checkpoint_directory / "model.safetensors")["head.weight"])


@pytest.mark.parametrize(
    ("file_name", "content"), [("model.json", "other"), ("run.json", "other"), ("run.json", '{"data": 1}')]
)
def test_an_output_directory_with_other_files_is_not_modified(data_directory, tmp_path, capsys, file_name, content):
    (tmp_path / file_name).write_text(content)
    assert main(["train", str(data_directory), f"--output={tmp_path}", *SMALL_OPTIONS]) == 1
    assert "files that are not from a run" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_an_output_directory_inside_the_data_is_rejected(build_train_command, data_directory, capsys):
    assert main(build_train_command(data_directory / "model")) == 1
    assert "would be read as data" in capsys.readouterr().err
    assert not (data_directory / "model").exists()


def test_an_output_directory_accepts_a_retry_and_more_epochs_but_no_other_run(build_train_command, tmp_path, capsys):
    assert main(build_train_command(tmp_path, "--learning-rate=1e30")) == 1
    assert "lower --learning-rate" in capsys.readouterr().err
    assert not (tmp_path / "weights.safetensors").exists()

    assert main(build_train_command(tmp_path, "--epochs=2")) == 0
    assert main(build_train_command(tmp_path, "--epochs=3")) == 0
    assert "after epoch 2 of 3" in capsys.readouterr().out

    trained_weight = read_head_weight(tmp_path)
    for option, message in [("--epochs=1", "already trained for 3 epochs"), ("--seed=1", "differs in: seed.")]:
        assert main(build_train_command(tmp_path, option)) == 1
        assert message in capsys.readouterr().err
    assert torch.equal(read_head_weight(tmp_path), trained_weight)
