"""Judges many random graphs. Run it from the folder `tests`, as `python -m differential`."""

import argparse
import multiprocessing
import signal
import sys
from pathlib import Path

import tvm_ext.compiler.driver  # noqa: F401 (loaded once, before the forks)
from differential import judging, recipes

_SECONDS = 120
_BATCH = 50


def _judge(seeds, args, progress, failures):
    for progress.value in seeds:
        signal.alarm(_SECONDS)
        options = (args.target, args.operators, args.big, not args.whole)
        if found := judging.report(progress.value, args.folder, *options):
            print(found, flush=True)
            failures.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--operators", nargs="*", help="draw only these")
    parser.add_argument("--big", action="store_true", help="draw 10 to 40 nodes")
    parser.add_argument("--whole", action="store_true", help="do not shrink a wrong graph")
    parser.add_argument("--folder", type=Path, default=Path("."), help="where failures are saved")
    args, context = parser.parse_args(), multiprocessing.get_context("fork")
    progress, failures = context.Value("q", args.first - 1), context.Value("q", 0)
    if not args.big:
        recipes.examples()
    while seeds := range(progress.value + 1, args.first + args.count)[:_BATCH]:
        # In another process, so that a crash or a hang is seen.
        process = context.Process(target=_judge, args=(seeds, args, progress, failures))
        process.start()
        process.join()
        if process.exitcode:
            print(f"seed {progress.value}: crashed or hung, code {process.exitcode}", flush=True)
            failures.value += 1
        print(f"judged up to seed {progress.value}", file=sys.stderr, flush=True)
    print(f"{failures.value} of {args.count} graphs failed")
    return int(failures.value > 0)


sys.exit(main())
