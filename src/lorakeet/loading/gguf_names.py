"""What the names of GGUF files say: which are parts of one model, and which one a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from lorakeet.common.errors import NotFoundError, quoted

SUFFIX = ".gguf"
MAX_CHOICES = 64  # that a message lists
PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# An underscore may come before a tag. One after it continues it, as in Q4_K_M and Q4_0_4_4.
TAG_START = r"(?<![a-z0-9])"
TAG_END = r"(?![a-z0-9_])"
USUAL_TAG = re.compile(rf"{TAG_START}(UD-)?([IT]?Q[0-9]|B?F16|F32|MXFP4)\w*", re.IGNORECASE)
FEW_BITS = re.compile(rf"{TAG_START}i?q[1-6]")


@dataclass(frozen=True)
class Model:
    """One GGUF model in a repository."""

    name: str  # its path, without the suffix or a part's number
    parts: tuple[str, ...]  # the paths that its files should have


def part_names(name: str) -> list[str]:
    """The names of all the parts of which this is one. Any other file is its own only part."""
    match = PART.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def models_among(paths: Iterable[str]) -> list[Model]:
    models = []
    seen: set[str] = set()
    for path in sorted(paths):
        if path in seen or not _is_model(path):
            continue
        parts = part_names(path)
        seen.update(parts)
        part = PART.fullmatch(path)
        models.append(Model(part["stem"] if part else path[: -len(SUFFIX)], tuple(parts)))
    return models


def choose(paths: Iterable[str], tag: str | None) -> Model:
    """The one model that a tag means. A repository with only one needs no tag."""
    models = models_among(paths)
    if not models:
        raise NotFoundError("it has no GGUF model")
    matches = models if tag is None else _matches(models, tag)
    if len(matches) == 1:
        return matches[0]

    if tag is None:
        problem = f"it has {len(models)} GGUF models"
    elif matches:
        problem = f"{len(matches)} of its GGUF models match {quoted(tag)}"
    else:
        problem = f"none of its GGUF models matches {quoted(tag)}"
    offered = matches or models
    choices = ", ".join(repr(_tag_of(model, models)) for model in offered[:MAX_CHOICES])
    if len(offered) > MAX_CHOICES:
        choices += f", or of {len(offered) - MAX_CHOICES} more"
    raise NotFoundError(f"{problem}; after its id and a colon, put one of {choices}")


def _is_model(path: str) -> bool:
    name = PurePosixPath(path).name.lower()
    if not name.endswith(SUFFIX) or "mmproj" in path.lower() or name.startswith("imatrix"):
        return False
    # A model in few bits may be named for the importance matrix that guided its rounding.
    return "imatrix" not in name or FEW_BITS.search(name) is not None


def _matches(models: list[Model], tag: str) -> list[Model]:
    """Looks for the tag as a path, as a file's name, in a file's name, and in a folder's name, in that order."""
    tag = tag.lower()
    by_path = [model for model in models if tag in map(str.lower, model.parts)]
    by_name = [model for model in models if any(path.endswith(f"/{tag}") for path in _spellings(model))]
    names = {model: PurePosixPath(model.name).name for model in models}
    folders = {model: str(PurePosixPath(model.name).parent) for model in models if "/" in model.name}
    return by_path or by_name or _with_tag(names, tag) or _with_tag(folders, tag)


def _spellings(model: Model) -> list[str]:
    """Each starts with a slash, so that a file at the top is found as one in a folder is."""
    return [f"/{path.lower()}" for path in (model.name, f"{model.name}{SUFFIX}", *model.parts)]


def _with_tag(names: dict[Model, str], tag: str) -> list[Model]:
    """A name that ends in the tag wins over those that only add to it, as model-UD-Q4_K_M adds to model-Q4_K_M."""
    pattern = re.compile(f"(?P<before>.*){TAG_START}{re.escape(tag)}{TAG_END}(?P<after>.*)")
    found = {model: match for model, name in names.items() if (match := pattern.fullmatch(name.lower()))}
    exact = [
        model
        for model, match in found.items()
        if not match["after"] and all(other["before"].startswith(match["before"]) for other in found.values())
    ]
    return exact or list(found)


def _tag_of(model: Model, models: list[Model]) -> str:
    """A short tag that means only this model, or else the path of its first file."""
    for match in USUAL_TAG.finditer(model.name):
        if _matches(models, match[0]) == [model]:
            return match[0]
    return model.parts[0]
