"""The code in a TorchScript archive, parsed with `ast`. It is never compiled or executed."""

import ast
import itertools
import re
import zipfile

from swishpress.graph.limits import MAX_NODES, require_within_limit
from swishpress.importers.pytorch.unpickle import get_archive_root, load_plain_pickle

# The limit on interpreter steps, over all runs of one file.
_MAX_STEPS = 50 * MAX_NODES
# As in "model.py(12): forward".
_STACK_FRAME = re.compile(r".*\(\d+\): \S+$", re.MULTILINE)


class ScriptCode:
    """The archive's classes and functions, by qualified name."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._step_counter = itertools.count()
        self._definitions_by_path: dict[str, dict[str, ast.stmt]] = {}

    def count_step(self) -> None:
        require_within_limit("steps in its forward", next(self._step_counter), _MAX_STEPS)

    def get_definition(self, qualified_name: str) -> ast.stmt:
        path = self._get_path(qualified_name)
        if path not in self._definitions_by_path:
            self._definitions_by_path[path] = _collect_definitions(ast.parse(self._archive.read(path)).body)
        return self._definitions_by_path[path][qualified_name.rpartition(".")[2]]

    def get_members(self, class_name: str) -> dict[str, ast.stmt]:
        definition = self.get_definition(class_name)
        return _collect_definitions(definition.body) if isinstance(definition, ast.ClassDef) else {}

    def is_traced(self, class_name: str) -> bool:
        """Return whether the class has methods that may have been traced, and so may have lost branches.

        The debug file maps byte offsets in the code to source text, which for traced code is a stack trace.
        """
        if not any(isinstance(member, ast.FunctionDef) for member in self.get_members(class_name).values()):
            return False
        path = self._get_path(class_name)
        definition = self.get_definition(class_name)
        lines = self._archive.read(path).splitlines(keepends=True)
        start = sum(map(len, lines[: definition.lineno]))
        end = sum(map(len, lines[: definition.end_lineno]))
        sources = [text for offset, text in self._read_source_map(path) if start <= offset < end and text]
        return not sources or any(map(_STACK_FRAME.match, sources))

    def _read_source_map(self, path: str) -> list[tuple[int, str]]:
        """Return pairs of a byte offset in the code file at `path` and the source text that it came from."""
        debug_path = f"{path}.debug_pkl"
        if debug_path not in self._archive.namelist():
            return []
        # Each entry is (offset, ((text, file name, line), start, end), ...). Newer files give indices for the text.
        match load_plain_pickle(self._archive.read(debug_path)):
            case ("FORMAT_WITH_STRING_TABLE", strings, entries):
                return [(entry[0], "".join(strings[index] for index in entry[1][0][0])) for entry in entries]
            case entries:
                return [(entry[0], entry[1][0][0]) for entry in entries]

    def _get_path(self, qualified_name: str) -> str:
        package = qualified_name.rpartition(".")[0]
        return f"{get_archive_root(self._archive)}/code/{package.replace('.', '/')}.py"


def _collect_definitions(statements: list[ast.stmt]) -> dict[str, ast.stmt]:
    definitions: dict[str, ast.stmt] = {}
    for statement in statements:
        match statement:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                definitions[name] = statement
    return definitions
