"""Does `auto` report inflated robustness on any opaque defence without saying so?

python benchmarks/gauntlet/run.py [NAME...]                # exits 1 if any figure is too high
python benchmarks/gauntlet/run.py --remeasure [NAME...]    # reruns the tailored attacks and rewrites tailored.json
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gauntlet import CASES
from gauntlet.case import STORED
from gauntlet.search import Search, naive_pgd


def remeasure(case):
    """Stores the clean accuracy and the figures of the tailored attack and of naive PGD (null without a gradient)."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    started, model = time.process_time(), case.build()
    search = Search(case, model)
    case.attack(search, model)
    naive = naive_pgd(case, model)
    figures = [*case.judge(search.best), None] if naive is None else case.judge(search.best, naive)
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    stored[case.name] = dict(zip(("clean", "tailored", "naive_pgd"), figures, strict=True))
    STORED.write_text(json.dumps({name: stored[name] for name in CASES if name in stored}, indent=2) + "\n")
    print(f"{case.name:<24} {stored[case.name]} {time.process_time() - started:5.0f} s", flush=True)


def compare(case):
    """Prints one line, and returns whether the figure is too high."""
    started = time.process_time()
    result = case.evaluate()
    seconds, too_high = time.process_time() - started, case.too_high(result)
    flag = "inconclusive" if result.inconclusive else "TOO HIGH" if too_high else ""
    figures = f"auto {case.figure(result):6.1%}  tailored {case.tailored:6.1%}"
    print(f"{case.name:<24} {figures} {seconds:5.0f} s  {flag}".rstrip(), flush=True)
    return too_high


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run (default: all)")
    parser.add_argument("--remeasure", action="store_true", help="rerun the tailored attacks instead of auto")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in CASES]:
        parser.error(f"no case is called {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    work = remeasure if arguments.remeasure else compare
    outcomes = [work(CASES[name]) for name in arguments.names or CASES]
    return int(any(outcomes))


if __name__ == "__main__":
    sys.exit(main())
