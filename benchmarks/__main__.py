"""Runs the benchmarks. With no NAME it runs them all, and writes docs/benchmarks.md.

Figures are kept in build/bench/results.json. Set BENCH_SMALL=1 to try the cases on small corpora.
"""

import argparse
import json
import os
import pkgutil
import sys
import time
from importlib import import_module

from benchmarks import cases, machine, page, runner
from benchmarks.setting import ENVIRONMENT, FOLDER, ROOT, SMALL

GROUPS = [module.name for module in pkgutil.iter_modules(cases.__path__)]
RESULTS = FOLDER / "results.json"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"GROUP or GROUP.CASE. Groups: {', '.join(GROUPS)}")
    parser.add_argument("--render", action="store_true", help="run nothing, and write the page from the kept figures")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name.partition(".")[0] not in GROUPS]:
        parser.error(f"there is no group for {unknown}. The groups are {GROUPS}.")
    if options.render and not RESULTS.exists():
        parser.error(f"there are no figures in {RESULTS}. Run `make bench` first.")

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() and (options.names or options.render) else {}
    runs = {} if options.render else _run(options.names or GROUPS, results)
    if options.names:
        print("\n" + page.touched_rows(results["runs"], runs))
    else:
        print("Wrote", page.write(results, FOLDER if SMALL else ROOT / "docs"))
    if failed := [name for name, each in runs.items() if not each]:
        sys.exit(f"These failed: {', '.join(failed)}")


def _run(names, results):
    """The new runs, which are also added to `results` and saved."""
    os.environ.update(ENVIRONMENT)
    for shared in ("torch", "datasets"):  # Imported once, and only now that the environment is set.
        import_module(shared)
    FOLDER.mkdir(parents=True, exist_ok=True)
    runner.forked(import_module("benchmarks.corpora").write_all)
    results.setdefault("machine", machine.describe())
    runs = {}
    for group in dict.fromkeys(name.partition(".")[0] for name in names):
        chosen = [] if group in names else [name.partition(".")[2] for name in names if name.startswith(f"{group}.")]
        started = time.monotonic()
        runs |= runner.run_group(group, chosen)
        print(f"{group} took {time.monotonic() - started:.0f} s", flush=True)
        results["runs"] = results.get("runs", {}) | runs
        RESULTS.write_text(json.dumps(results, indent=1))
    return runs


if __name__ == "__main__":
    main()
