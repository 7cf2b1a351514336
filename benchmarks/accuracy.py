"""The accuracy benchmark: run `fit` or a peer on its rows, compare commits, and render the tables.

docs/benchmarks.md states the method.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import record
import simulations
import tables
from measure import FITS
from peers import PEERS
from rows import DAILY, HUNDRED, ROWS

HERE = Path(__file__).resolve().parent
SUBSETS = {"all": list(ROWS), "daily": DAILY, "hundred": HUNDRED}
# These would spare a process some compiling.
UNSET = ("JAX_COMPILATION_CACHE_DIR", "JAX_DISABLE_MOST_OPTIMIZATIONS")


def git(*arguments):
    result = subprocess.run(["git", *arguments], cwd=HERE.parent, capture_output=True)
    if result.returncode:
        sys.exit(f"git {' '.join(arguments)} failed: {result.stderr.decode().strip()}")
    return result.stdout


def short_hash(revision):
    return git("rev-parse", "--verify", f"{revision}^{{commit}}").decode()[:7]


def short_hashes(revisions):
    return "+".join(map(short_hash, revisions.split("+")))


def export(commit, folder):
    """Write the package as it was at `commit`, and return the folder to import it from."""
    (target := Path(folder, commit)).mkdir(exist_ok=True)
    archive = git("archive", commit, "numpyro_ino")
    subprocess.run(["tar", "-x", "-C", target], input=archive, check=True)
    return target


def run_script(script, package, *arguments):
    """Run a script in a cold process that imports the exported `package`; return its output."""
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    environment["PYTHONPATH"] = os.pathsep.join([str(package), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, HERE / script, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


def data_path(name, arguments):
    if name in simulations.SIMULATIONS:
        return arguments.cache / simulations.commit_of(name) / f"{name}.npz"
    return arguments.data / f"{name}.npz"


def run_row(name, arguments, package):
    """Measure a row. Trouble that is not the method's own raises `CalledProcessError`."""
    paths = [data_path(file, arguments) for file in ROWS[name].files]
    for path in paths:
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder:
                simulators = export(simulations.commit_of(path.stem), folder)
                run_script("simulations.py", simulators, path.stem, path)
    job = json.dumps([name, arguments.method, list(map(str, paths)), arguments.cap])
    try:
        return json.loads(run_script("measure.py", package, job).splitlines()[-1])
    except subprocess.CalledProcessError as error:
        ending = -error.returncode
        if ending == signal.SIGPROF:
            return {"failure": f"Over the cap of {arguments.cap:g} s"}
        if ending < 0 or ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            raise
        return {"failure": f"The process ended with {signal.Signals(ending).name}"}


def run(arguments):
    """Measure the rows that are not recorded yet, in the order given."""
    commit = short_hash(arguments.commit)
    prefix = arguments.method, commit if arguments.method in FITS else ""
    recorded = {} if arguments.again else record.read(arguments.record)
    done = {key for key, x in recorded.items() if key[0] in PEERS or record.is_complete(x)}
    names = [name for name in chosen_rows(arguments) if (*prefix, name) not in done]
    files = {file for name in names for file in ROWS[name].files}
    given = sorted(files - set(simulations.SIMULATIONS))
    if missing := [f"{x}.npz" for x in given if not data_path(x, arguments).exists()]:
        sys.exit(f"{arguments.data} lacks {', '.join(missing)}. Give their folder as --data DIR.")
    cores = sorted(os.sched_getaffinity(0))
    if not 1 <= arguments.jobs * arguments.cores <= len(cores):
        sys.exit(
            f"Each job needs its own cores, so --jobs times --cores must be 1 to {len(cores)}."
        )

    def take_cores():
        # For this thread, and the processes that it starts.
        os.sched_setaffinity(0, {cores.pop() for _ in range(arguments.cores)})

    arguments.record.parent.mkdir(parents=True, exist_ok=True)
    unrecorded = []
    with tempfile.TemporaryDirectory() as folder:
        package = export(commit, folder)
        pool = ThreadPoolExecutor(arguments.jobs, initializer=take_cores)
        try:
            jobs = {pool.submit(run_row, x, arguments, package): x for x in names}
            for job in as_completed(jobs):
                if isinstance(job.exception(), subprocess.CalledProcessError):
                    unrecorded.append(jobs[job])
                    continue
                key = (*prefix, jobs[job])
                record.store(arguments.record, {key: job.result()})
                print(*key, record.read(arguments.record)[key], flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    if unrecorded:
        sys.exit(f"Not recorded, for the reasons above: {', '.join(unrecorded)}.")


def compare(arguments):
    """Print each row's change from one commit to another, and the totals."""
    commits = map(short_hashes, (arguments.old, arguments.new))
    results = record.read(arguments.record)
    if arguments.rerun:
        results, factor = record.rescaled(results, record.read(arguments.rerun))
        print(f"The recorded times of that commit are scaled by {factor:.3f}.")
    print(record.compare(results, chosen_rows(arguments), *commits))


def merge(arguments):
    """Add the results of another file to the record."""
    if not arguments.file.exists():
        sys.exit(f"There is no file {arguments.file}.")
    record.store(arguments.record, record.read(arguments.file))


def docs(arguments):
    """Render the tables of docs/benchmarks.md from the record."""
    page = tables.PAGE.read_text(encoding="utf-8")
    commit = short_hashes(arguments.commit) if arguments.commit else tables.commit_of(page)
    rendered = tables.render(page, record.read(arguments.record), commit)
    if not arguments.check:
        tables.PAGE.write_text(rendered, encoding="utf-8")
    elif rendered != page:
        sys.exit("docs/benchmarks.md differs from the record: run `benchmarks/accuracy.py docs`.")


def chosen_rows(arguments):
    return list(dict.fromkeys(row for name in arguments.rows for row in SUBSETS.get(name, [name])))


def command_line():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(action):
        own = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        own.set_defaults(action=action)
        own.add_argument("--record", type=Path, default=HERE / "accuracy.csv", metavar="FILE")
        return own.add_argument

    rows = {"nargs": "+", "choices": [*SUBSETS, *ROWS], "default": ["all"], "metavar": "ROW"}
    rows["help"] = "some of %(choices)s"
    option = command(run)
    option("--rows", **rows)
    option("--method", choices=[*FITS, *PEERS], default="fit")
    option("--commit", default="HEAD", help="the commit of the package to measure")
    option("--data", type=Path, default=".", metavar="DIR", help="the folder of the .npz files")
    option("--cache", type=Path, default="results", metavar="DIR", help="for simulated data")
    option("--jobs", type=int, default=1, help="how many rows run at once")
    option("--cores", type=int, default=1, help="how many each row has")
    option("--cap", type=float, default=1200, metavar="SECONDS", help="of CPU time for a row")
    option("--again", action="store_true", help="measure recorded rows too, and replace them")
    option = command(compare)
    option("old")
    option("new", nargs="?", default="HEAD")
    option("--rows", **rows)
    option("--rerun", type=Path, metavar="FILE", help="a few rows of OLD from this machine")
    command(merge)("file", type=Path)
    option = command(docs)
    option("--commit", help="the commit to show, or several as NEW+OLD; by default the page's own")
    option("--check", action="store_true", help="write nothing, and fail if the page is outdated")
    return parser


if __name__ == "__main__":
    arguments = command_line().parse_args()
    arguments.action(arguments)
