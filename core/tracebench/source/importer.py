"""The import hook through which a replay gets the user's modules from the capsule."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


class SealedImporter:
    """`files` gives the source file of each sealed module by name, or None for a namespace package."""

    def __init__(self, files: Mapping[str, str | None]) -> None:
        self.files = files

    def install(self) -> None:
        """From now on, prefer the sealed modules to any others of the same names."""
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.files:
            return None
        file = self.files[name]
        return self.spec_of(name, file) if file else ModuleSpec(name, None, is_package=True)

    def spec_of(self, name: str, file: str) -> ModuleSpec | None:
        """Say how a module is loaded. By default the whole file runs."""
        return spec_from_file_location(name, file)
