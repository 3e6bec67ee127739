"""Whole commands, each in a cold process."""

from pathlib import Path

from benchmarks.harness import medians, python, row

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
LOOK = "import mlflow, sys; c = mlflow.MlflowClient(); c.get_run(sys.argv[1]); c.list_artifacts(sys.argv[1])"


def command(*arguments):
    return lambda: python("-m", "tracebench", *arguments)


run = python(EXAMPLES / "existing_runs.py").split()[-1]
command("export", python(EXAMPLES / "record_decisions.py").split()[-1], "--output", "small.tar")()

auditing, looking = medians(command("audit-run", run), lambda: python("-c", LOOK, run))
row("`audit-run`, cold", auditing, "Import MLflow, get the run, list its artifacts", looking, at_most=1.2)
helping, checking, importing = medians(
    command("--help"), command("verify", "small.tar"), lambda: python("-c", "import mlflow")
)
row("`--help`", helping, "`import mlflow`", importing, at_most=0.25)
row("`verify FILE`, small", checking, "`import mlflow`", importing, at_most=0.25)
