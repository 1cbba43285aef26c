"""Runs ``python -m weightpress``, or ``python custom_nodes/<folder>`` without installing."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _import_folder(name: str) -> str:
    """Import this folder as the package ``name``, whatever the folder itself is called."""
    root = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    spec = importlib.util.spec_from_file_location(name, root / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


if __name__ == "__main__":
    package = __package__ or _import_folder("weightpress")
    sys.exit(importlib.import_module(".cli", package).main())
