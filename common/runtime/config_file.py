"""Reading a config as people save it: YAML, or `key = value` lines. Values stay text until their type is known."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from common.errors import InputError, first_line

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
MAX_KEYS = 2000  # after aliases are expanded, which a small file can make enormous


def read_config_file(path: Path) -> dict[str, Any]:
    """Settings by key, each a string, a list of strings or None. Nested keys are joined with dots."""
    text = read_text(path, "config file")
    lines = [line.strip() for line in text.splitlines()]
    first_setting = next((line for line in lines if not _is_remark(line)), "")
    if re.match(r"[\w-]+[ \t]*=", first_setting):
        return _read_assignments(lines, path)
    return _read_yaml(text, path)


def read_text(path: Path, kind: str, most_bytes: int = MAX_BYTES) -> str:
    """A text file from any editor. `kind` says what it should be, for the message."""
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes // 1024} KiB for a {kind}")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8 or UTF-16, with or without a byte-order mark
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\N{NO-BREAK SPACE}", " ")  # from text pasted out of a web page


def _is_remark(line: str) -> bool:
    """A blank line, a comment, or the title of a section."""
    return not line or line.startswith(("#", ";", "["))


def _read_assignments(lines: list[str], path: Path) -> dict[str, Any]:
    """configargparse's format: a list is [a, b], a bare key is true, # and ; start comments, sections do not count."""
    settings: dict[str, Any] = {}
    for number, line in enumerate(lines, 1):
        if _is_remark(line):
            continue
        without_comment = re.split(r"\s[#;]", line)[0]
        key, equals, value = (part.strip() for part in without_comment.partition("="))
        if not re.fullmatch(r"[\w-]+", key):
            raise InputError(f"{path}, line {number}: write one 'key = value' a line")
        name = key.lstrip("-").replace("-", "_")
        if name in settings:
            raise InputError(f"{path}, line {number}: {name} is given twice; keep one")

        if not equals:
            settings[name] = "true"
        elif value.startswith("[") and value.endswith("]"):
            items = [_unquoted(item) for item in value[1:-1].split(",")]
            settings[name] = [item for item in items if item]
        else:
            settings[name] = _unquoted(value) or None
    return settings


def _unquoted(text: str) -> str:
    return text.strip().strip("\"'")


def _read_yaml(text: str, path: Path) -> dict[str, Any]:
    try:
        try:
            root = _compose(text, path)
        except yaml.YAMLError:
            root = _compose(text.expandtabs(4), path)  # YAML forbids the tabs that editors insert
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: not valid YAML ({error.problem}). Write 'key: value' lines.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a YAML text file ({first_line(error)})") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings: write one 'key: value' a line, with a space after the colon")
    settings: dict[str, Any] = {}
    _flatten(root, (), settings, set(), path)
    return settings


def _compose(text: str, path: Path) -> yaml.Node | None:
    """The file's tree of nodes. Composing recurses, so the depth is checked first by parsing, which does not."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")
    return yaml.compose(text, yaml.BaseLoader)


def _flatten(
    mapping: yaml.MappingNode, parents: tuple[str, ...], settings: dict[str, Any], seen: set[str], path: Path
) -> None:
    """Add the values under `mapping` to `settings`. `seen` holds the keys so far, those of nested mappings too."""
    for key, node in mapping.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a plain name")
        keys = (*parents, key.value.replace("-", "_"))
        name = ".".join(keys)
        if name in seen:
            raise InputError(f"{where}: {name} is given twice; keep one")
        seen.add(name)
        if len(seen) > MAX_KEYS or len(keys) > MAX_DEPTH:
            raise InputError(f"{path} is over the limit of {MAX_KEYS} keys in {MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode) and node.value:
            _flatten(node, keys, settings, seen, path)
        elif isinstance(node, yaml.ScalarNode):
            is_null = node.value in ("", "~") and not node.style  # a quoted one is text
            settings[name] = None if is_null else node.value
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            settings[name] = [item.value for item in node.value]
        else:
            raise InputError(f"{where}: {name} must be a value or a flat list")
