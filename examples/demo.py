"""The README's story, on real MLflow runs in a scratch folder: `python examples/demo.py [FOLDER]`."""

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


def example(script, what):
    """Runs a script, and returns the last run id that it prints, if any."""
    print(f"\n# {what}", flush=True)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip().rpartition(" ")[2][:8]


def tracebench(*arguments):
    print(f"\n$ tracebench {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tracebench", *arguments], check=True)


if __name__ == "__main__":
    fresh_folder(Path(sys.argv[1] if sys.argv[1:] else "build/demo").resolve())
    tracebench(
        "audit-run", example(EXAMPLES / "existing_runs.py", "1. A run with nothing of TraceBench in it")
    )

    shutil.copytree(EXAMPLES / "loan_service", "loan_service")
    example("loan_service/prepare.py", "2. A loan service, with a model and a database of made-up customers")
    run = example(
        "loan_service/apply.py",
        "It decides three applications under tracebench.autolog(), and replays them as it ends",
    )

    print("\n# 3. Its code, its model and its database are deleted. Why was customer-0017 declined?")
    shutil.rmtree("loan_service")
    for name in ("model.ubj", "loans.db"):
        os.remove(name)
    tracebench("show", run, "--subject", "customer-0017")
    tracebench("replay", run, "--trust-code")
    tracebench("show", run, "--subject", "customer-0017", "--output", "customer-0017.html")
    print(f"\n# Open {Path('customer-0017.html').resolve()}")
