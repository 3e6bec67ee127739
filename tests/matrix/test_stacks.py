import pytest

from tests.matrix.__main__ import main
from tests.matrix.stacks import Failed, require_unchanged

BEFORE = {"mlflow": "3.1.0", "wandb": "0.28.0"}


@pytest.mark.parametrize(
    ("after", "said"),
    [
        ({**BEFORE, "wandb": "0.32.0"}, "wandb 0.28.0 -> 0.32.0"),
        ({"wandb": "0.28.0"}, "mlflow 3.1.0 -> removed"),
    ],
)
def test_an_install_may_add_packages_and_may_not_change_or_remove_one(after, said):
    require_unchanged(BEFORE, {**BEFORE, "tracebench": "0.1.0"})
    with pytest.raises(Failed, match=said):
        require_unchanged(BEFORE, after)


def test_the_matrix_names_the_tool_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("tests.matrix.stacks.Stack.prefix", tmp_path / "stack")
    assert "needs micromamba, mamba or conda on PATH" in main(["oldest"])
