"""python -m benchmarks [NAME ...]: each group runs in a scratch folder, in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GROUPS = ("recording", "ingest", "commands", "replay")

print("| Work | TraceBench | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
for group in sys.argv[1:] or GROUPS:
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("MLFLOW_", "TRACEBENCH_"))
            },
            "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
            "TRACEBENCH_HOME": f"{folder}/home",
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_LOGGING_LEVEL": "ERROR",
            "WANDB_MODE": "offline",
            "WANDB_SILENT": "true",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DATA_DIR": folder,
            "WANDB_CACHE_DIR": folder,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        subprocess.run([sys.executable, "-m", f"benchmarks.{group}"], cwd=folder, env=environment, check=True)
