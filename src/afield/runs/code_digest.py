"""A digest of the code that a user's method can reach, whatever its comments and layout.

From the class, it follows each global name to the statements that bind it, and imports into the
user's other files. So a script that defines a method and then trains with it may change its calls.
"""

import ast
import hashlib
import inspect
import site
import symtable
import sys
import sysconfig
import textwrap
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path


def code_digest(kind: type) -> str | None:
    """None for a class without source, such as one typed at a prompt."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
        file = Path(inspect.getfile(kind))
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    package = getattr(sys.modules.get(kind.__module__), "__package__", None) or ""
    reach = _Reach(own_package=kind.__module__.partition(".")[0])
    reach.add(definition, file, package)
    return hashlib.sha256("\n".join(sorted(reach.texts)).encode()).hexdigest()


class _Reach:
    """The statements found so far, as normalised text."""

    def __init__(self, own_package: str) -> None:
        self.own_package = own_package
        self.texts: set[str] = set()
        self._asked: set[tuple[Path, str]] = set()
        self._statements: dict[Path, list[tuple[ast.stmt, set[str]]]] = {}

    def add(self, statement: ast.stmt, file: Path, package: str) -> None:
        self.texts.add(text := ast.unparse(_without_docstrings(statement)))
        nodes = list(ast.walk(statement))
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    self._follow_import(node, alias, attributes, package)
        for name in set(_globals_read(symtable.symtable(text, file.name, "exec"))):
            self._follow(name, attributes, file, package)

    def _follow(self, name: str, attributes: set[str], file: Path, package: str) -> None:
        """Add what binds `name` in `file`. Of a module, the `attributes` are followed."""
        asked = {(file, f"{name}.{attribute}") for attribute in ("", *attributes)}
        if asked <= self._asked:
            return
        is_new = (file, f"{name}.") not in self._asked
        self._asked |= asked
        for statement, bound in self._read(file):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    if alias.name == "*":
                        self._follow_import(statement, ast.alias(name), attributes, package)
                    elif name == (alias.asname or alias.name.partition(".")[0]):
                        self.texts.add(f"{name}: {getattr(statement, 'module', '')} {alias.name}")
                        self._follow_import(statement, alias, attributes, package)
            elif is_new and name in bound:
                self.add(statement, file, package)

    def _follow_import(
        self,
        node: ast.Import | ast.ImportFrom,
        alias: ast.alias,
        attributes: set[str],
        package: str,
    ) -> None:
        module = alias.name
        if isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                if found := self._users_file(parent):
                    self._follow(alias.name, attributes, *found)
                module = f"{parent}.{alias.name}"
        if found := self._users_file(module):
            for attribute in attributes:
                self._follow(attribute, attributes, *found)

    def _users_file(self, module: str) -> tuple[Path, str] | None:
        """A module's file and package, unless it is a library's. Nothing is imported."""
        top, *parts = module.split(".")
        try:
            root = None if top == "afield" else find_spec(top)
        except (ImportError, ValueError):
            return None
        if root is None:
            return None
        files = (
            {} if parts or not root.has_location else {Path(str(root.origin)): root.parent or ""}
        )
        for folder in root.submodule_search_locations or () if parts else ():
            files[Path(folder, *parts).with_suffix(".py")] = module.rpartition(".")[0]
            files[Path(folder, *parts, "__init__.py")] = module
        for file, package in files.items():
            is_own = top == self.own_package or not _is_installed(file)
            if is_own and file.suffix == ".py" and file.is_file():
                return file, package
        return None

    def _read(self, file: Path) -> list[tuple[ast.stmt, set[str]]]:
        if file not in self._statements:
            self._statements[file] = []
            with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as source:
                statements = ast.parse(source.read()).body
                self._statements[file] = [(each, _names_bound(each)) for each in statements]
        return self._statements[file]


def _is_installed(file: Path) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(file.is_relative_to(folder) for folder in libraries)


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        # A class may read a global and then bind the same name, as in `rate = rate`.
        in_function = isinstance(table, symtable.Function)
        if symbol.is_referenced() and (symbol.is_global() or not in_function):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child)


def _names_bound(statement: ast.stmt) -> set[str]:
    """The globals that a top-level statement binds, or assigns a part of."""
    symbols = symtable.symtable(ast.unparse(statement), "", "exec").get_symbols()
    bound = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    for target in statement.targets if isinstance(statement, ast.Assign) else ():
        bound |= {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    return bound


def _without_docstrings(statement: ast.stmt) -> ast.stmt:
    for node in ast.walk(statement):
        has_body = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if has_body and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            node.body = node.body[1:] or [ast.Pass()]  # type: ignore[attr-defined]
    return statement
