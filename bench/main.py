"""Measures Stretto and its peers in turn, and says which targets hold.

It fails only if a contestant breaks down. FairScale and DeepSpeed take part only when they are
asked for. They and the trainers are installed from PyPI under $STRETTO_CACHE.
"""

import argparse
import json
import shlex
import signal
import sys
import textwrap
from pathlib import Path
from typing import Any

import axes
import messaging
import scaling
import traffic
import training
from contest import Contest, hold, result_of
from report import hardware, lines_of


def all_contests(train_flags: list[str]) -> dict[str, Contest]:
    of_training = training.contests(train_flags) | traffic.contests(train_flags)
    return of_training | axes.contests() | scaling.contests(train_flags) | messaging.contests()


def parse_flags() -> argparse.Namespace:
    contests = all_contests([])
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog="contests and their contestants:\n"
        + "\n".join(f"  {name}: {', '.join(each.entries)}" for name, each in contests.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    choices = dict.fromkeys([*contests, *(name.partition("/")[0] for name in contests)])
    add("names", nargs="*", choices=choices, metavar="NAME", help="contests, or their groups (all)")
    add("--rounds", type=int, metavar="N", help="turns of each contestant (set by the contest)")
    add("--only", type=lambda text: text.split(","), metavar="CONTESTANT,...")
    add("--libraries", action="store_true", help="add FairScale and DeepSpeed")
    add(
        "--train-flags", type=shlex.split, default=[], metavar="'FLAG...'", help="for stretto train"
    )
    add("--json", type=Path, metavar="FILE", help="also write the results, with every sample")
    flags = parser.parse_args()
    asked = flags.names or contests
    flags.names = [
        each for name in asked for each in contests if name in (each, each.split("/")[0])
    ]
    known = {contestant for name in flags.names for contestant in contests[name].entries}
    if unknown := set(flags.only or []) - known:
        parser.error(f"--only: {min(unknown)!r} is none of {', '.join(sorted(known))}")
    if flags.rounds is not None and flags.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if flags.json and (flags.json.is_dir() or not flags.json.parent.is_dir()):
        parser.error(f"--json: {flags.json} cannot be written")
    return flags


def is_wanted(contestant: str, flags: argparse.Namespace) -> bool:
    if contestant in training.LIBRARIES and flags.libraries:
        return True
    return contestant in flags.only if flags.only else contestant not in training.LIBRARIES


def main() -> int:
    flags = parse_flags()
    # Leave by way of the handlers that end the contestants.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    contests = all_contests(flags.train_flags)
    results: dict[str, Any] = {}
    settings = ""
    print(f"On {hardware()}. Each figure is a median, with its range.")
    for name in flags.names:
        contest = contests[name]
        entrants = [each for each in contest.entries if is_wanted(each, flags)]
        if not entrants:
            continue
        rounds = flags.rounds or contest.rounds
        if contest.settings != settings:
            settings = contest.settings
            print("\n" + textwrap.fill(settings, 100))
        print(f"\n{name}: {contest.title}; {rounds} round{'s' * (rounds > 1)}", flush=True)
        results[name] = result_of(contest, hold(contest, entrants, rounds))
        print(*lines_of(results[name]), sep="\n", flush=True)
        if flags.json:
            document = {"version": 1, "hardware": hardware(), "contests": results}
            flags.json.write_text(json.dumps(document, indent=1) + "\n")
    return 1 if any(result["failed"] for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
