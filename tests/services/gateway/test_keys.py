import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.settings import ApiSettings
from draftmesh.shared.store.base import OPERATOR

ONE, TWO, THREE, ADMIN = (f"secret-{word}-0123456789" for word in ("one", "two", "three", "admin"))
FILE = f"# tenant  key\n\nacme {ONE}\n  acme\t{TWO}  # until May\n \nme@example.org {THREE}"


def load(tmp_path, content, **flags):
    (tmp_path / "keys").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_keys(ApiSettings(api_keys_file=str(tmp_path / "keys"), **flags))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_is_read_however_it_was_saved(tmp_path, ending, encoding):
    keys = load(tmp_path, FILE.replace("\n", ending).encode(encoding), admin_key=ADMIN + ending)
    assert [keys.tenant(key) for key in (ONE, TWO, THREE, ADMIN)] == ["acme", "acme", "me@example.org", OPERATOR]
    assert {keys.tenant(key) for key in ("", "acme", ONE[:-1], ONE + "0", ONE.upper(), "clé", "\udcff")} == {None}


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (f"# keys\r\n\r\n{ONE}\r\n", {}, "Line 3 .* two words"),
        (f"acme {ONE} {TWO}", {}, "Line 1 .* two words"),
        (f"acme: {ONE}", {}, "Line 1 .* tenant's name"),
        (f"{ONE} acme", {}, "Line 1 .* 16 to 512"),
        (f'acme "{ONE}"', {}, "Line 1 .* without quotes"),
        (f"acme {ONE}#note", {}, "Line 1 .* a key of"),
        (f"acme {ONE}\nother {TWO}\nother {ONE}", {}, "Line 3 .* repeats the key of line 1"),
        (FILE.encode("utf-16"), {}, "save it as UTF-8"),
        (FILE, {"admin_key": ONE}, "a key of its own"),
        (FILE, {"admin_key": "secret"}, "admin key must be"),
        (FILE, {"admin_key": ""}, "admin key must be"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_and_no_key_is_shown(tmp_path, content, flags, words):
    with pytest.raises(DraftmeshError, match=words) as raised:
        load(tmp_path, content, **flags)
    assert "secret" not in str(raised.value)


def test_only_the_absence_of_both_flags_opens_the_gateway(tmp_path):
    assert load_keys(ApiSettings()) is None
    assert load_keys(ApiSettings(admin_key=ADMIN)).tenant(ONE) is None
    for path in (str(tmp_path / "missing"), ""):
        with pytest.raises(DraftmeshError, match="Cannot read the API keys"):
            load_keys(ApiSettings(api_keys_file=path))
