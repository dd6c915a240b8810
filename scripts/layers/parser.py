"""Parses a Rust crate into its module tree, with the paths that each module mentions.

This is a token scanner, not a full parser. It does not expand macros, it skips items under #[cfg(test)], and it treats
a `use` inside a function as if it were at the top of the module.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

RustPath = tuple[str, ...]

TOKEN_PATTERN = re.compile(
    r"""
      (?P<ignored> \s+ | //[^\n]* )
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes)    # raw string
    | [bc]?"(?:\\.|[^"\\])*"                   # string
    | b?'(?:\\.[^']*|[^'\\])'                  # character
    | '?(?:r\#)?\w+                            # lifetime, identifier or number
    | /\* | :: | .
    """,
    re.VERBOSE | re.DOTALL,
)
COMMENT_DELIMITER_PATTERN = re.compile(r"/\*|\*/")
# Attributes name functions in strings, as in #[serde(with = "crate::duration")].
QUOTED_PATH_PATTERN = re.compile(r'"((?:crate|super|self)(?:::\w+)+)"')
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
OPENING_BRACKETS, CLOSING_BRACKETS = {"(", "[", "{"}, {")", "]", "}"}
END_OF_FILE = ""


@dataclass(frozen=True)
class Token:
    text: str
    line: int


@dataclass(frozen=True)
class Reference:
    """A path as written in the source, in a `use` declaration or inline."""

    path: RustPath
    line: int
    is_use: bool = False


@dataclass
class Module:
    path: RustPath
    file: Path
    tokens: list[Token] = field(default_factory=list)
    item_names: set[str] = field(default_factory=set)
    imports_by_name: dict[str, RustPath] = field(default_factory=dict)
    glob_imports: list[RustPath] = field(default_factory=list)
    references: list[Reference] = field(default_factory=list)


def find_comment_end(source: str, start: int) -> int:
    """Returns the offset after the block comment that opens at `start`. Block comments nest."""
    depth = 0
    for delimiter in COMMENT_DELIMITER_PATTERN.finditer(source, start):
        depth += 1 if delimiter[0] == "/*" else -1
        if depth == 0:
            return delimiter.end()
    return len(source)


def tokenize(source: str) -> Iterator[Token]:
    offset, line = 0, 1
    while match := TOKEN_PATTERN.match(source, offset):
        end = match.end()
        if match[0] == "/*":
            end = find_comment_end(source, offset)
        elif not match["ignored"]:
            yield Token(match[0], line)
        line += source.count("\n", offset, end)
        offset = end


class FileParser:
    """Parses one source file, and the files of its `mod` declarations, into `modules`."""

    def __init__(self, file: Path, modules: dict[RustPath, Module]) -> None:
        self.tokens = list(tokenize(file.read_text()))
        self.index = 0
        self.modules = modules

    def peek(self, offset: int = 0) -> str:
        index = self.index + offset
        return self.tokens[index].text if 0 <= index < len(self.tokens) else END_OF_FILE

    def advance(self) -> str:
        text = self.peek()
        self.index += 1
        return text

    def accept(self, *texts: str) -> bool:
        """Consumes the next tokens if they equal `texts`."""
        is_match = all(self.peek(offset) == text for offset, text in enumerate(texts))
        if is_match:
            self.index += len(texts)
        return is_match

    def parse_module(self, module: Module, child_directory: Path) -> None:
        """Parses up to the module's closing brace, or to the end of the file."""
        self.modules[module.path] = module
        depth = 0
        path_attribute = None
        while (text := self.peek()) != END_OF_FILE:
            line = self.tokens[self.index].line
            if self.accept("#", "[", "cfg", "(", "test", ")", "]"):
                self.skip_item()
            elif self.accept("#", "[", "path", "="):
                path_attribute = module.file.parent / self.advance().strip('"')
            elif self.accept("mod"):
                self.parse_child_module(module, child_directory, path_attribute)
                path_attribute = None
            elif self.peek(1) != "<" and self.accept("use"):  # `use<..>` is a capture list.
                self.parse_use_tree(module, ())
            elif text.isidentifier() and self.peek(-1) != ".":
                if depth == 0 and self.peek(-1) in ITEM_KEYWORDS:
                    module.item_names.add(text)
                module.tokens.append(Token(text, line))
                module.references.append(Reference(self.parse_path(), line))
            else:
                self.advance()
                depth += (text == "{") - (text == "}")
                if depth < 0:
                    return
                module.tokens.append(Token(text, line))
                if quoted_path := QUOTED_PATH_PATTERN.fullmatch(text):
                    module.references.append(Reference(tuple(quoted_path[1].split("::")), line))

    def skip_item(self) -> None:
        """Skips the item, statement or field that follows an attribute."""
        depth = 0
        is_item = False
        while (text := self.peek()) != END_OF_FILE and not (depth == 0 and text in CLOSING_BRACKETS):
            self.advance()
            is_item = is_item or text in ITEM_KEYWORDS or text in ("impl", "let")
            depth += (text in OPENING_BRACKETS) - (text in CLOSING_BRACKETS)
            # A comma ends a field, but in an item it separates generic arguments.
            if depth == 0 and (text in (";", "}") or (text == "," and not is_item)):
                return

    def parse_child_module(self, parent: Module, directory: Path, path_attribute: Path | None) -> None:
        name = self.advance()
        path = (*parent.path, name)
        if self.accept("{"):
            self.parse_module(Module(path, parent.file), directory / name)
        elif path_attribute:
            parse_file(path, path_attribute, path_attribute.parent, self.modules)
        else:
            file = directory / f"{name}.rs"
            parse_file(path, file if file.exists() else directory / name / "mod.rs", directory / name, self.modules)

    def parse_path(self) -> RustPath:
        segments = [self.advance()]
        while self.peek(1).isidentifier() and self.accept("::"):
            segments.append(self.advance())
        return tuple(segments)

    def parse_use_tree(self, module: Module, prefix: RustPath) -> None:
        line = self.tokens[self.index].line
        self.accept("::")
        if self.accept("{"):
            while not self.accept("}"):
                self.parse_use_tree(module, prefix)
                self.accept(",")
        elif self.accept("*"):
            module.glob_imports.append(prefix)
            module.references.append(Reference(prefix, line, is_use=True))
        elif not self.peek().isidentifier():
            raise SyntaxError(f"{module.file}:{line}: unexpected token {self.peek()!r} in a use declaration")
        else:
            path = (*prefix, *self.parse_path())
            if self.peek() == "::":
                self.parse_use_tree(module, path)
                return
            if path[-1] == "self":
                path = path[:-1]
            module.imports_by_name[self.advance() if self.accept("as") else path[-1]] = path
            module.references.append(Reference(path, line, is_use=True))


def parse_file(path: RustPath, file: Path, child_directory: Path, modules: dict[RustPath, Module]) -> None:
    FileParser(file, modules).parse_module(Module(path, file), child_directory)


def parse_crate(root_file: Path) -> dict[RustPath, Module]:
    """Returns the crate's modules by path. Every path starts with `crate`."""
    modules: dict[RustPath, Module] = {}
    parse_file(("crate",), root_file, root_file.parent, modules)
    return modules
