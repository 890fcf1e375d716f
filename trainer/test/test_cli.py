import pytest

from insitu_train.cli import build_parser, main

FEATURE_OPTIONS = "cache backbone side every precision"
TRAINING_OPTIONS = "seed fine_tune dimensions epochs batch learning_rate augment draws alpha beta renew"


@pytest.mark.parametrize(
    ("arguments", "expected_options"),
    [
        (["train"], f"{FEATURE_OPTIONS} {TRAINING_OPTIONS} method"),
        (["protocol"], f"{FEATURE_OPTIONS} {TRAINING_OPTIONS} methods gamma delta seeds"),
        (["filters"], f"{FEATURE_OPTIONS} gamma delta window length hidden epochs seeds"),
        (["film"], "frames"),
        (["recipe", "--work=work"], "work episodes steps"),
    ],
)
def test_the_commands_and_options_keep_their_public_names(arguments, expected_options):
    options = build_parser().parse_args([*arguments, "data", "--output=output"])
    assert set(vars(options)) == {"handler", "data", "output", *expected_options.split()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--side=100"], "multiple of 14"),
        (["train", "--epochs=0"], "--epochs must be at least 1"),
        (["train", "--alpha=nan"], "--alpha must be at least 0"),
        (["filters", "--gamma=1"], "--gamma must be at most 0.999"),
        (["protocol", "--seeds=0"], "--seeds must be at least 1"),
        (["film", "--frames=0"], "--frames must be at least 1"),
        (["recipe", "--work=work", "--steps=0"], "--steps must be at least 1"),
    ],
)
def test_an_invalid_option_is_named_and_nothing_is_written(data_directory, tmp_path, capsys, arguments, message):
    assert main([*arguments, str(data_directory), f"--output={tmp_path}"]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
