import hashlib
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from draftmesh.compose_passwords import main, set_grafana_password, set_redis_password
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from tests.harness.processes import free_port

# Grafana's maintainers give this salt and hash for resetting the password to "admin".
SALT = "F3FAxVm33R"
PUBLIC = "59acf18b94d7eb0694c61e60ce44c110c7a683ac6a8f09580d626f90f4a242000746579358d77dd9e570e83fa24faa88a8a6"


def hashed(password):
    return hashlib.pbkdf2_hmac("sha256", password.encode(), SALT.encode(), 10_000, 50).hex()


def execute(folder, statement, *values):
    with closing(sqlite3.connect(folder / "grafana.db")) as database, database:
        return database.execute(statement, values).fetchall()


def stored(folder):
    return (folder / "password").read_text(encoding="utf-8").removesuffix("\n")


@pytest.mark.parametrize(("service", "public"), [("redis", "draftmesh-local"), ("grafana", "admin")])
def test_a_password_is_made_once_and_a_variable_wins(tmp_path, service, public):
    def start(given, folder=tmp_path):
        set_redis_password(folder, given) if service == "redis" else set_grafana_password(folder, folder, given)
        return stored(folder)

    first = start(None)
    assert len(first) == 48
    assert first != start(None, tmp_path / "elsewhere")
    assert [start(given) for given in (None, "", "mine", None)] == [first, first, "mine", "mine"]
    assert (start(public), len(start(None))) == (public, 48)
    assert not (tmp_path / "grafana.db").exists()  # Grafana would find no admin to give the password to.


@pytest.mark.parametrize("password", ['a "quoted" \\ päss #word', "x\nport 0"])
async def test_redis_takes_any_password_as_text(tmp_path, password):
    set_redis_password(tmp_path, password)
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    command = ["redis-server", tmp_path / "redis.conf", "--bind", "127.0.0.1", "--port", str(port := free_port())]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:  # noqa: ASYNC220
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            settings = StoreSettings(redis_url=f"redis://127.0.0.1:{port}?password_file={tmp_path}/password")
            async with open_store(settings) as store:
                assert await store.corpora("model") == []
        finally:
            server.kill()


def test_grafanas_admin_loses_the_public_password_and_a_chosen_one_only_to_a_new_variable(tmp_path):
    def start(given):
        applies = set_grafana_password(tmp_path, tmp_path, given)
        admin, other = (each for [each] in execute(tmp_path, "SELECT password FROM user"))
        assert (other, applies) == (hashed("other"), admin == hashed(stored(tmp_path)))
        return admin

    assert hashed("admin") == PUBLIC
    execute(tmp_path, "CREATE TABLE user (id INTEGER PRIMARY KEY, password, salt)")
    execute(tmp_path, "INSERT INTO user VALUES (1, ?, ?), (2, ?, ?)", PUBLIC, SALT, hashed("other"), SALT)
    assert start(None) == hashed(stored(tmp_path)) != PUBLIC
    assert start("admin") == PUBLIC
    assert start(None) == hashed(stored(tmp_path)) != PUBLIC
    assert start("given") == hashed("given")
    execute(tmp_path, "UPDATE user SET password = ? WHERE id = 1", hashed("chosen"))
    assert [start(given) for given in ("given", None, "new")] == [hashed("chosen"), hashed("chosen"), hashed("new")]


def test_a_half_made_database_is_left_to_grafana_and_a_damaged_one_stops_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", *(str(tmp_path / name) for name in ("redis", "grafana", ""))])
    execute(tmp_path, "CREATE TABLE migration_log (id)")
    main()
    assert stored(tmp_path / "grafana") != stored(tmp_path / "redis")
    (tmp_path / "grafana.db").write_text("This is no database." * 100)
    with pytest.raises(SystemExit, match="Grafana's database: file is not a database"):
        main()
