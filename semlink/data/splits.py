"""Assigns a directory's files to splits by their paths, and selects rows as a `datasets` split expression does."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath

import datasets

from semlink.errors import InputError

UNSPLIT = "train"  # What `datasets` calls all rows of a data set without splits.
# In order of preference when the user names no split.
_KEYWORDS = {
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("train", "training"), "train"),
}
_GENERIC_WORDS = frozenset(["set", "split", "data", "images"])
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def group_tables(names: Iterable[str]) -> dict[str | None, list[str]]:
    """Group table files by the split that their relative path names, or under None."""
    groups = defaultdict[str | None, list[str]](list)
    for name in names:
        path = PurePosixPath(name)
        shard = _SHARD_NAME.match(path.name)
        keyword = next((word for word in _split_words(str(path.with_suffix(""))) if word in _KEYWORDS), None)
        groups[keyword or (shard[1].lower() if shard and path.parent.name == "data" else None)].append(name)
    return dict(groups)


def find_split_directories(names: Collection[str]) -> dict[str, str]:
    """Return the relative directory of each split among the image paths `names`, or nothing if they name classes.

    Directories are splits if their names differ only in a split keyword, as seg_train and seg_test do. Beside bus,
    train is a class. The splits may be inside one enclosing directory, as an extracted archive has.
    """
    directories = sorted({name.partition("/")[0] for name in names if "/" in name})
    has_root_images = any("/" not in name for name in names)
    matches = defaultdict[tuple[str, ...], dict[str, str]](dict)
    for directory in directories:
        words = _split_words(directory)
        if keyword := next((word for word in words if word in _KEYWORDS), None):
            other_words = tuple(word for word in words if word != keyword and word not in _GENERIC_WORDS)
            matches[other_words][directory] = _KEYWORDS[keyword]
    for other_words, splits in matches.items():
        has_several_splits = len(set(splits.values())) > 1
        if len(splits) == len(directories) and (has_several_splits or not (other_words or has_root_images)):
            return {directory.lower(): directory for directory in directories}
        if has_several_splits:
            other = next(directory for directory in directories if directory not in splits)
            raise InputError(
                f"the directory has the splits {', '.join(splits)}, but also {other}: name one subdirectory as the data"
            )
    if len(directories) == 1 and not has_root_images:
        inner = find_split_directories([name.partition("/")[2] for name in names])
        return {split: f"{directories[0]}/{directory}" for split, directory in inner.items()}
    return {}


def choose_default_split(splits: Collection[str]) -> str:
    """Return the held-out split if there is one."""
    keywords = {_find_keyword(split) for split in splits}
    return next((keyword for keyword in _KEYWORDS if keyword in keywords), next(iter(splits)))


def select_split(
    expression: str, splits: Collection[str], load_split: Callable[[str], datasets.Dataset]
) -> datasets.Dataset:
    """Return the rows of an expression such as test, train[:10%] or train+validation. Only those splits are loaded."""
    tables = []
    for term in expression.replace(" ", "").split("+"):
        name, bracket, bounds = term.partition("[")
        table = concatenate_tables([load_split(split) for split in _match_splits(name.lower(), splits)])
        if bracket:
            try:
                (rows,) = datasets.ReadInstruction.from_spec(f"rows[{bounds}").to_absolute({"rows": len(table)})
            except ValueError as error:
                raise InputError(f"the split {term!r} is not a slice such as train[:500] or train[10%:]") from error
            table = table.select(range(rows.from_, rows.to) if rows.from_ < rows.to else [])
        tables.append(table)
    return concatenate_tables(tables)


def concatenate_tables(tables: list[datasets.Dataset]) -> datasets.Dataset:
    try:
        return tables[0] if len(tables) == 1 else datasets.concatenate_datasets(tables)
    except ValueError as error:
        raise InputError(f"the data set's files have different column types: {error}") from error


def _match_splits(name: str, splits: Collection[str]) -> list[str]:
    """Prefer the exact name, then the same keyword, then its synonyms."""
    candidates = (
        [split for split in splits if name in (split.replace(" ", ""), "all")],
        [split for split in splits if _find_keyword(split) == name],
        [split for split in splits if _KEYWORDS.get(_find_keyword(split)) == _KEYWORDS.get(name, "")],
    )
    if matches := next(filter(None, candidates), None):
        return matches
    if list(splits) == [UNSPLIT]:
        raise InputError(
            f"the data set has no splits, so all its rows are read: omit the split {name!r}", code="unknown_split"
        )
    raise InputError(f"the data set has no split {name!r}: it has {', '.join(splits)}", code="unknown_split")


def _find_keyword(split: str) -> str:
    return next((word for word in _split_words(split) if word in _KEYWORDS), "")


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())
