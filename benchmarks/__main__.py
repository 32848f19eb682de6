"""Finds the benchmarks, runs each in a process of its own, and reports."""

import argparse
import ast
import subprocess
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench, charts, machine, report
from benchmarks.harness.figures import medians_of

FOLDER = Path(__file__).parent
# Each module in these folders is a benchmark, which the command knows by the module's own name.
TOPICS = ("firing", "cluster", "workers", "workflows", "operating", "tricks")
PATHS = {path.stem: path for topic in TOPICS for path in sorted(FOLDER.glob(f"{topic}/[!_]*.py"))}


def discover():
    """Each benchmark's name and summary. Read, not imported, so that a broken import stops only its own."""
    found = {}
    for path in PATHS.values():
        module = ast.parse(path.read_text())
        if any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in module.body):
            found[path.stem] = (ast.get_docstring(module) or path.stem).splitlines()[0]
    return found


def run_here(name, summary, quick, only, output, repeats):
    """Run one benchmark. What it measured is reported even if it then fails."""
    print(f"\n## {name}: {summary}\n", flush=True)
    context = {"benchmark": name, "quick": quick, "only": only, **machine.describe()}
    bench = Bench(quick, only)
    began = time.monotonic()
    complete = False
    try:
        with closing(bench):
            for _ in range(repeats):
                with bench.trial():
                    import_module(f"benchmarks.{PATHS[name].parent.name}.{name}").run(bench)
        complete = True
    finally:
        bench.figures = medians_of(bench.figures)
        if (grids := [grid for grid in bench.grids if grid.rows]) or bench.figures:
            tables = report.tables(bench.figures, grids)
            print(f"\n{tables}\n\nTook {time.monotonic() - began:.0f} s.", flush=True)
            output.mkdir(parents=True, exist_ok=True)
            (output / f"{name}.md").write_text(tables + "\n")
            report.save_json(output / f"{name}.json", bench.figures, grids, complete=complete, **context)
            charts.save(output / f"{name}.svg", summary, bench.figures, grids)


def main():
    benchmarks = discover()
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Measure celery_wheel and its peers."
    )
    parser.add_argument("names", nargs="*", help="the benchmarks to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that they work")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="of a benchmark's cases, those with this text",
    )
    parser.add_argument(
        "--repeats", type=int, default=1, help="report the median of so many runs, with its spread"
    )
    parser.add_argument("--list", action="store_true", help="list the benchmarks")
    parser.add_argument("--output", type=Path, help="folder for tables, JSON and charts")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in benchmarks]:
        parser.error(f"no benchmark is named {unknown[0]}. Choose from: {', '.join(benchmarks)}")
    names = options.names or list(benchmarks)
    output = (options.output or FOLDER / "results" / ("quick" if options.quick else "full")).absolute()

    if options.list:
        for name in names:
            print(f"{name:<20}{benchmarks[name]}")
    elif options.child:
        run_here(names[0], benchmarks[names[0]], options.quick, options.only, output, options.repeats)
    else:
        for key, value in machine.describe().items():
            print(f"{key}: {value}", flush=True)
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            "--child",
            f"--output={output}",
            f"--repeats={options.repeats}",
            *(f"--only={text}" for text in options.only),
        ]
        command += ["--quick"] if options.quick else []
        failed = [name for name in names if subprocess.run([*command, name], cwd=FOLDER.parent).returncode]
        print(f"\nTables, JSON and charts are in {output}")
        if failed:
            sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
