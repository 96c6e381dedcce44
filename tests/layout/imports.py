"""Finds the modules of one Rust crate that import each other."""

import re
from collections.abc import Iterator, Mapping

# The path from the crate's root, such as ("proxy", "stages").
Module = tuple[str, ...]

USE = re.compile(r"(pub(?:\([^)]*\))? )?\buse ([^;]+);")
INLINE_PATH = re.compile(r"(?<![:\w])\w+(?:::\w+)+")


def expand(tree: str) -> list[str]:
    """Gives `a::b` and `a::c::d` for `a::{b, c::{d}}`."""
    prefix, brace, rest = tree.strip().partition("{")
    if not brace:
        return [prefix] if prefix else []
    paths, depth, item = [], 0, ""
    for character in rest[:-1] + ",":
        if character == "," and depth == 0:
            paths += [prefix + path for path in expand(item)]
            item = ""
        else:
            depth += (character == "{") - (character == "}")
            item += character
    return paths


def imported_name(path: str) -> str:
    return re.split("::| as ", path)[-1]


class Crate:
    def __init__(self, sources: Mapping[Module, str]) -> None:
        self.code = {
            module: re.sub("//.*", "", source.split("#[cfg(test)]\nmod tests {")[0])
            for module, source in sources.items()
        }

    def uses(self, module: Module) -> Iterator[tuple[bool, str]]:
        """Each path in a `use`, and whether it is exported again."""
        for public, tree in USE.findall(self.code[module]):
            yield from ((bool(public), path) for path in expand(tree))

    def definer(self, module: Module, path: str) -> Module | None:
        """The module that defines what `path` names, or None if that is in another crate."""
        names = path.split(" as ")[0].split("::")
        if (
            names[0] not in ("crate", "super", "self")
            and (*module, names[0]) not in self.code
        ):
            return None
        for name in names:
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in self.code:
                module = (*module, name)
            else:
                uses = (
                    used for _, used in self.uses(module) if imported_name(used) == name
                )
                source = next(uses, None)
                return self.definer(module, source) if source else module
        return module

    def imports(self, module: Module) -> set[Module]:
        """Exporting a name again does not count, unless the module also uses that name."""
        body = USE.sub("", self.code[module])
        words = set(re.findall(r"\w+", body))
        paths = [
            path
            for public, path in self.uses(module)
            if not public or imported_name(path) in words
        ]
        found = (
            self.definer(module, path) for path in paths + INLINE_PATH.findall(body)
        )
        return {other for other in found if other is not None and other != module}

    def cycles(self) -> list[tuple[str, str]]:
        """A folder imports whatever the files in it import."""
        edges = set()
        for module in self.code:
            for other in self.imports(module):
                differing = (
                    i + 1 for i, (a, b) in enumerate(zip(module, other)) if a != b
                )
                depth = next(differing, None)
                edges.add(("::".join(module[:depth]), "::".join(other[:depth])))
        return sorted((a, b) for a, b in edges if a < b and (b, a) in edges)
