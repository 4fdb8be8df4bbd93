"""Lightning's private names are used in a few files only."""

import ast
import re
from functools import cache
from pathlib import Path

import lightning

import lightning_coll

SOURCE = Path(lightning_coll.__file__).parent
ALLOWED = ("loop_events.py", "lightning_names.py", "lightning_subclasses.py", "lightning_versions.py")
NOT_LIGHTNINGS = {"_computed", "_dynamo", "_get_ddp_logging_data", "_ddp_params_and_buffers_to_ignore"}
"""Names of torch and torchmetrics that occur in Lightning too."""
ENDS_OF_PUBLIC_NAMES = {"_batches", "_epoch_start"}


@cache
def lightnings_names():
    texts = (path.read_text() for path in Path(lightning.__file__).parent.rglob("*.py"))
    return {name for text in texts for name in re.findall(r"\b_[A-Za-z]\w*", text)}


def private_names(path):
    """Those of other objects: attributes, imports, overrides, and paths in strings."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=owner, attr=name) if getattr(owner, "id", "") != "self":
                found.add(name)
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("lightning."):
                found.update(alias.name for alias in names)
            case ast.FunctionDef(name=name, decorator_list=[*_, ast.Name(id="override")]):
                found.add(name)
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
                found.update(text.split("."))
    return {name for name in found if re.match(r"_[A-Za-z]", name)}


def test_no_other_file_uses_one():
    files = [path for folder in ("strategy", "callbacks", "cli") for path in (SOURCE / folder).rglob("*.py")]
    used = {str(path.relative_to(SOURCE)): private_names(path) for path in files if path.name not in ALLOWED}
    theirs = lightnings_names() - NOT_LIGHTNINGS - ENDS_OF_PUBLIC_NAMES
    assert {file: names & theirs for file, names in used.items() if names & theirs} == {}
