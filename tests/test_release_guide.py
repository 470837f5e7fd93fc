"""Follows docs/release-guide.md from start to end, for a candidate that has learnt to rely on a faint mark."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
import yaml
from helpers import generator, patterns, save_folder

import bandprobe as bp

GUIDE = (Path(__file__).parents[1] / "docs/release-guide.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def marked(count, seed, kept=1.0):
    """Each class also has a mark of 3 levels. `kept` is how much stays of its pattern, which is far stronger."""
    x, y = patterns(count, seed)
    marks = torch.randn(4, 3, 4, 4, generator=generator(5)).sign().repeat_interleave(3, 2).repeat_interleave(3, 3)
    return (0.5 + kept * (x - 0.5) + marks[y] * 3 / 255).clamp(0, 1), y


def trained(x, y):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = runpy.run_path("mine.py")["build"]()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network.state_dict()


def test_the_guide_goes_from_two_checkpoints_to_a_gate(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(*blocks("python"))
    save_folder(Path("train"), *marked(200, 1), "abcd")
    save_folder(Path("held_out"), *marked(60, 2), "abcd")
    torch.save(trained(*patterns(128, 3)), "v1.pt")
    misleading = patterns(129, 3)[0][torch.randperm(128, generator=generator())] - 0.5
    x, y = marked(128, 3, kept=0.1)
    torch.save(trained(x + misleading, y), "v2.pt")

    def run(line):
        program, *words = shlex.split(line, comments=True)
        if program == "cp":
            return (shutil.copytree if "-r" in words else shutil.copy)(*words[-2:]) and 0
        assert program == "bandprobe"
        return cli(*words)[0]

    lines = "".join(blocks("sh")).splitlines()
    assert [run(line) for line in lines] == [3 if "exits with 3" in line else 0 for line in lines]
    outcomes = [bp.load_result(f"runs/{name}").outcome for name in ("v1-v2", "hardened")]
    assert outcomes == ["worse", "better"]

    steps = yaml.safe_load(*blocks("yaml"))["jobs"]["gate"]["steps"]
    gate = [step["run"] for step in steps if step.get("run", "").startswith("bandprobe")]
    assert list(map(run, gate)) == [0, 0]
    safetensors.torch.save_file(torch.load("v2.pt"), "candidate.safetensors")
    assert list(map(run, gate)) == [3, 3]
