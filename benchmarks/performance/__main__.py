"""Measures each line of docs/performance.md beside its baseline, and prints the table. Keep the machine idle.

python -m benchmarks.performance [PART...]
"""

import argparse
from importlib import import_module

PARTS = [
    "step",
    "length",
    "requests",
    "busy",
    "server",
    "workers",
    "loop",
    "tokens",
    "sampler",
    "crowd",
    "cache",
    "modes",
    "start",
    "quickstart",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")

    print("| What | Baseline | Measured |\n| --- | --- | --- |")
    for part in options.parts or PARTS:
        for row in import_module(f"benchmarks.performance.{part}").measure():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
