import threading

import pytest

import bandprobe as bp
from bandprobe.core import progress
from bandprobe.core.progress import Tally, announce_cost, progress_bar


def test_with_no_terminal_progress_is_logged_even_while_nothing_advances(monkeypatch):
    lines, logged = [], threading.Event()
    monkeypatch.setattr(progress, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(progress.log, "info", lambda form, line: (lines.append(line), logged.set()))
    with progress_bar("Attacking", 4000) as advance:
        assert logged.wait(20) and lines[0].startswith("Attacking: 0 of 4,000 (0%) after")
        advance(1000)
        while "left" not in lines[-1]:
            logged.clear()
            assert logged.wait(20)
    assert lines[-1].startswith("Attacking: 1,000 of 4,000 (25%) after")
    assert "bandprobe progress" not in [thread.name for thread in threading.enumerate()]


def test_a_short_job_says_nothing(capsys):
    with progress_bar("Attacking", 4) as advance:
        advance(4)
    announce_cost(100, 10_000, 32 * 32)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("total", "now", "ending"),
    [
        (400, 60, "100 of 400 (25%) after 60 s, about 3 min left."),
        (400, 200, "after 3 min, about 40 s left."),
        (400, 600, "after 10 min, about 30 min left."),
        (100_000, 60, "about 16 h 39 min left."),
        (None, 60, "100 done after 60 s."),
    ],
)
def test_the_time_left_follows_the_pace(total, now, ending):
    tally = Tally("Attacking", total, started=1000)
    tally.advance(100, 1060)
    assert tally.line(1000 + now).endswith(ending)


def test_a_huge_job_states_its_cost(capsys):
    announce_cost(50_000, 5_000_000, 224 * 224)
    assert "about 5,000,000 model passes on 50,000 images" in capsys.readouterr().err


def test_evaluate_states_its_cost_before_it_attacks(net, data, monkeypatch, capsys):
    def attack(images, labels):
        said.append(capsys.readouterr().err)
        return images

    said = []
    monkeypatch.setattr(progress, "HUGE", 1)
    bp.evaluate(net, data, bp.Threat(0.01), attack=["fgsm", attack])
    assert "This is a large job" in said[0] and "on 24 images" in said[0]
