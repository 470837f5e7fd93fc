import re
import shlex

import pytest
import typer

from bandprobe.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_names_every_option_plainly_and_its_examples_parse(name, cli):
    status, text, _ = cli(name, "--help")
    assert status == 0 and not re.search(r"<\w+[^>]*>|\d{10}", text)
    assert all(flag in text for each in COMMANDS[name].params for flag in each.opts if flag.startswith("--"))
    examples = text.partition("Examples:")[2].replace("\\\n", " ").strip().splitlines()
    assert examples
    for _, command, *words in map(shlex.split, examples):
        assert command == name
        COMMANDS[name].make_context(name, words)


def test_no_arguments_list_the_commands(cli):
    text = "".join(cli()[1:])
    assert all(f"  {name} " in text for name in COMMANDS)


@pytest.mark.parametrize(
    "words",
    [
        "evaluate --eps",
        "craft --eps",
        "detect --detector pixelcnn --eps",
        "profile --eps",
        "train adversarial --eps",
        "train standard --test-eps",
    ],
)
def test_every_command_refuses_an_eps_of_the_whole_range(words, cli, tmp_path):
    status, _, errors = cli(*words.split(), 1, "--model", "none", "--data", "none", "--out", tmp_path)
    assert status == 2 and "Did you mean 1/255" in errors
