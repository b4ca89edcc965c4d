"""The file of --api-keys: what it grants, and that its refusals name a remedy and quote no key."""

import hashlib
import traceback
from types import SimpleNamespace

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.services.access import Access, Caller

ADMIN, ACME, GUEST = (f"{name}-key-0123456789abcdef" for name in ("admin", "acme", "guest"))
ACME_HASH = hashlib.sha256(ACME.encode()).hexdigest()
KEYS = f"""
[[keys]]
key = "{ADMIN}"
tenant = "ops"
manage = true

[[keys]]
sha256 = "{ACME_HASH}"
tenant = "acme"
weight = 3
adapters = ["r4*", "acme-*"]

[[keys]]
key = "{GUEST}"
tenant = "guest"
"""

BAD_FILES = [
    (KEYS.replace("weight", "wieght"), "entry 2: .*did you mean weight"),
    (KEYS.replace(GUEST, ADMIN), "entry 3: it repeats"),
    (KEYS.replace(GUEST, ACME), "entry 3: it repeats"),
    (KEYS.replace(GUEST, "short"), "16 or more"),
    (KEYS.replace(GUEST, f"{GUEST} x"), "without spaces"),
    (KEYS.replace(f'"{GUEST}"', GUEST), r"not TOML \(at line 14"),
    (KEYS.replace('"guest"', '"acme"'), "weight differs"),
    (KEYS.replace('tenant = "guest"', ""), "needs a tenant"),
    (KEYS.replace(f'key = "{GUEST}"', ""), "either key or sha256"),
    (KEYS + f'sha256 = "{"0" * 64}"', "either key or sha256"),
    (KEYS.replace(ACME_HASH, ACME_HASH[2:]), "64 hex digits"),
    (KEYS + "weight = 0", "from 0.001 to 1e6"),
    (KEYS + "weight = nan", "from 0.001 to 1e6"),
    (KEYS + 'manage = "false"', "manage has the wrong type"),
    (KEYS + "adapters = [1]", "list names"),
    # A key where something else belongs.
    (KEYS.replace(ACME_HASH, ACME), "64 hex digits"),
    (KEYS + f'weight = "{GUEST}"', "weight has the wrong type"),
    (KEYS + f'manage = "{GUEST}"', "manage has the wrong type"),
    (KEYS + f'adapters = "{GUEST}"', "adapters has the wrong type"),
    (KEYS + f"adapters = [{{{GUEST} = 1}}]", "adapters has the wrong type"),
    (KEYS.replace(f'"{GUEST}"', f'["{GUEST}"]'), "key has the wrong type"),
    (KEYS + f'{GUEST} = "guest"', "unknown field; use .*tenant"),
    (f'keys = ["{GUEST}"]', "not a table"),
    (f'{GUEST} = "guest"', r"needs a \[\[keys\]\] table"),
    (f"[{GUEST}]\n[{GUEST}]", "not TOML"),
]


def calling_with(key):
    return SimpleNamespace(invocation_metadata=lambda: [("authorization", f"Bearer {key}")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_each_key_has_its_own_rights_or_the_defaults(tmp_path, encoding):
    file = tmp_path / "keys.toml"
    file.write_text(KEYS, encoding)
    access = Access(file)
    assert access.identify(calling_with(ADMIN)) == Caller("ops", 1, ("*",), manages=True)
    assert access.identify(calling_with(ACME)) == Caller("acme", 3, ("r4*", "acme-*"), manages=False)


@pytest.mark.parametrize(("text", "cause"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, text, cause):
    file = tmp_path / "keys.toml"
    file.write_text(text)
    with pytest.raises(StartupError, match=cause) as caught:
        Access(file)
    assert "0123456789" not in str(caught.value)
    assert "0123456789" not in "".join(traceback.format_exception(caught.value))


def test_a_refused_reload_keeps_the_old_keys(tmp_path):
    file = tmp_path / "keys.toml"
    file.write_text(KEYS)
    access = Access(file)
    file.write_text(KEYS.replace(GUEST, "short"))
    with pytest.raises(StartupError):
        access.reload()
    assert access.identify(calling_with(GUEST)).tenant == "guest"
