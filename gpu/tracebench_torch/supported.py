"""The versions of torch, transformers and peft whose models can be captured."""

from typing import Any

from tracebench.process.library_versions import require_versions

TORCH, TRANSFORMERS, PEFT = "torch>=2.4,<3", "transformers>=4.57,<6", "peft>=0.17,<1"
_BY_PACKAGE = {"torch": TORCH, "transformers": TRANSFORMERS, "peft": PEFT}


def require_supported(model: Any) -> None:
    """Raise `Unsupported` if any of the model's layers comes from an unsupported version of a library."""
    classes = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    packages = {each.__module__.partition(".")[0] for each in classes}
    require_versions(tuple(wanted for package, wanted in _BY_PACKAGE.items() if package in packages))
