"""The CUDA tests and then the benchmarks, within a time limit and without a network.

Run it with --prepare first, on a machine that has the data sets and pyg-lib, and take the folder
PYG_HETERO_CACHE along. Logs and figures are written as they come, so a stage that runs out of time
keeps what it has.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import report

_SHARE_OF_TESTS = 0.4


def _run(arguments, log, seconds):
    """The exit status of ``python -m`` with these arguments, or ``None`` if its time ran out."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *map(str, arguments)],
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:  # Its workers too, or they would share the GPU with the next stage.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _outcome(status):
    return {0: "passed", None: "ran out of time"}.get(status, "FAILED")


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--prepare", action="store_true", help="only fill PYG_HETERO_CACHE")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="a folder")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    args = parser.parse_args()
    import torch  # Here, so that its seconds count towards the limit.

    from benchmarks import cuda_suite

    if args.device == "cuda" and not (args.prepare or torch.cuda.is_available()):
        sys.exit("torch finds no GPU; --device cpu rehearses the run")
    cuda_suite.prepare()  # Any missing input shows now, and not after the tests.
    if args.prepare:
        return
    args.out.mkdir(parents=True, exist_ok=True)
    figures, seconds = args.out / "cuda.json", 60 * args.minutes - 5
    figures.unlink(missing_ok=True)

    tests = ["pytest", "-v", "--tb=short", "-k", "cuda", "-n", "auto", "--maxprocesses", 12]
    tested = _run(tests, args.out / "tests.log", seconds * _SHARE_OF_TESTS)
    log = (args.out / "tests.log").read_text()
    counts = [f"{log.count(f'] {word} ')} {word.lower()}" for word in ("PASSED", "FAILED", "ERROR")]
    print(f"The tests {_outcome(tested)}: {', '.join(counts)}", flush=True)

    options = ["--suite", "cuda", "--device", args.device, "--rounds", 1, "--out", figures]
    left = start + seconds - time.monotonic()
    timed = _run(["benchmarks", *options], args.out / "benchmarks.log", left)
    print(f"The benchmarks {_outcome(timed)}")
    if not figures.exists():
        sys.exit(f"There are no figures; see {args.out / 'benchmarks.log'}")
    results = json.loads(figures.read_text())
    (args.out / "cuda.md").write_text(report.tables(results) + "\n")
    print(f"The tables are in {args.out / 'cuda.md'}")
    sys.exit(int(tested != 0 or bool(timed) or report.has_faults(results)))


if __name__ == "__main__":
    main()
