"""The stubs, the docstrings and the list in api/ agree with the package."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobs import ROOT

import unicomm


def public() -> Iterator[tuple[str, Any]]:
    for name in unicomm.__all__:
        yield name, (item := getattr(unicomm, name))
        for member in sorted(vars(item)) if isinstance(item, type) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}", getattr(item, member)


def parameters(item: Any) -> str:
    bare = [
        it.replace(annotation=it.empty)
        for it in inspect.signature(item).parameters.values()
        if it.name != "self"
    ]
    return str(inspect.Signature(bare))


def test_the_names_are_those_in_the_list_of_the_api() -> None:
    def line(name: str, item: Any) -> str:
        if isinstance(item, type) and issubclass(item, Exception):
            fields = "".join(f"unicomm.{name}.{field}\n" for field in inspect.get_annotations(item))
            return f"unicomm.{name}: {', '.join(base.__name__ for base in item.__bases__)}\n{fields}"
        is_class = isinstance(item, type) and (item.__text_signature__ or "__init__" in vars(item))
        has_signature = inspect.isroutine(item) or is_class
        return f"unicomm.{name}{parameters(item) if has_signature else ''}\n"

    listed = "".join(line(*each) for each in public())
    listed += "unicomm.numba.Status\nunicomm.numba.team_type\nunicomm.torch.ProcessGroup\n"
    if os.environ.get("WRITE_API"):
        (ROOT / "api/python.txt").write_text(listed)
    assert listed == (ROOT / "api/python.txt").read_text(), "if this is meant, run the test with WRITE_API=1"


def test_every_name_has_a_docstring_and_a_stub_with_its_parameters() -> None:
    # The classes that are written in Python need no stubs.
    compiled = {it for it in unicomm.__all__ if getattr(unicomm._core, it, None) is getattr(unicomm, it)}
    stubs: dict[str, Any] = {}
    for node in ast.parse(Path(unicomm.__file__).with_name("_core.pyi").read_text()).body:
        if isinstance(node, ast.ClassDef) and node.name in compiled:
            stubs |= {f"{node.name}.{it.name}": it for it in node.body if isinstance(it, ast.FunctionDef)}
    members = {name: item for name, item in public() if "." in name and name.split(".")[0] in compiled}
    assert [name for name, item in public() if not item.__doc__] == []
    assert set(members) == {name for name in stubs if "._" not in name}
    for name, item in members.items():
        if callable(item):
            for argument in ast.walk(stubs[name].args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            assert f"({ast.unparse(stubs[name].args)})".replace("(self, ", "(").replace(
                "(self)", "()"
            ) == parameters(item), name
