"""The package's optional dependencies."""

from importlib.util import find_spec

from lorakeet.common.errors import LorakeetError

MODULES = {
    "gateway": ("starlette", "uvicorn"),
    "fleet": ("psycopg", "obstore"),
    "peft": ("peft",),
    "tensorizer": ("tensorizer",),
}


def require_extra(extra: str, purpose: str, error: type[LorakeetError] = LorakeetError) -> None:
    """Raises an error with the command that installs the extra, if `purpose` would fail without it."""
    missing = [module for module in MODULES[extra] if find_spec(module) is None]
    if missing:
        raise error(f"{purpose} needs {' and '.join(missing)}; run: pip install 'lorakeet[{extra}]'")
