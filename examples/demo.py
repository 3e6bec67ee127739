"""`make demo`: makes real MLflow runs in a scratch folder, then runs TraceBench's commands on them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
MARKER = ".tracebench-demo"


def fresh_folder(folder):
    if folder.exists() and any(folder.iterdir()) and not (folder / MARKER).exists():
        sys.exit(f"{folder} holds other files: name an empty or new folder")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / MARKER).touch()
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "TRACEBENCH_"))]:
        del os.environ[name]
    os.environ.update(
        MLFLOW_TRACKING_URI="sqlite:///mlflow.db",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_MODEL_CATALOG_URI="",
        TRACEBENCH_HOME=str(folder / "home"),
    )


def example(name, what):
    """Runs a script, and returns the run ids on its last line."""
    print(f"\n# {what} (examples/{name})", flush=True)
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    *said, ids = done.stdout.splitlines()
    print("".join(f"{line}\n" for line in said if line.startswith("#")), end="")
    return [run_id[:8] for run_id in ids.split()]


def tracebench(*arguments):
    print(f"\n$ tracebench {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tracebench", *arguments], check=True)


if __name__ == "__main__":
    fresh_folder(Path(sys.argv[1]).resolve())
    for run in example("existing_runs.py", "Two runs with nothing of TraceBench in them"):
        tracebench("audit-run", run)

    [run] = example("record_decisions.py", "A job that records its decisions, and then loses its model file")
    tracebench("audit-run", run, "--require", "365")
    tracebench("show", run, "--subject", "customer-81")

    [run] = example("capture_generation.py", "A language model, captured while it samples")
    tracebench("replay", run, "--strict", "--attach")
