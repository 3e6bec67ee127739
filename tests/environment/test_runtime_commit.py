"""The commit in a runtime's description is the application's, wherever its launcher is installed."""

import subprocess
import sys
from types import SimpleNamespace

from tracebench.environment import runtime


def _repository(folder):
    folder.mkdir()
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", folder.name], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_a_launcher_inside_another_repository_gives_the_applications_commit(tmp_path, monkeypatch):
    tools, shop = tmp_path / "tools", tmp_path / "shop"
    _, commit = _repository(tools), _repository(shop)
    (launcher := tools / "site-packages" / "uvicorn").mkdir(parents=True)
    installed = (*runtime.installed_paths(), str(launcher.parent))
    monkeypatch.setattr(runtime, "installed_paths", lambda: installed)
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(launcher / "__main__.py")))
    monkeypatch.setitem(sys.modules, "shop_service", SimpleNamespace(__file__=str(shop / "service.py")))
    monkeypatch.syspath_prepend(shop)  # As `--app-dir` does.
    for folder in (shop, tools):
        monkeypatch.chdir(folder)
        assert runtime.describe_runtime()["source"] == {"commit": commit, "clean": True}
