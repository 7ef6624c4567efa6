"""Gives Compose's Redis and Grafana their passwords: python -m draftmesh.compose_passwords REDIS GRAFANA GRAFANA_DATA

The first two are folders, each of which gets a file `password`. That is REDIS_PASSWORD or GRAFANA_PASSWORD if it is
set, otherwise the one from the last start, and otherwise a random one. Every user may read the files, since the
containers run as different ones. On the host, only root can reach a volume.
"""

import hashlib
import os
import secrets
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from draftmesh.shared.store.files import replace_file

_GRAFANA_DEFAULT = "admin"


def set_redis_password(folder: Path, given: str | None) -> None:
    """Redis reads it from `redis.conf`, because every user of the host can see a container's command line."""
    password = given or _stored(folder) or secrets.token_hex(24)
    escaped = "".join(f"\\x{byte:02x}" for byte in password.encode())
    _publish(folder / "password", password)
    _publish(folder / "redis.conf", f'requirepass "{escaped}"')


def set_grafana_password(folder: Path, data: Path, given: str | None) -> None:
    """Grafana reads the file only when it creates its database, so an existing database is changed here.

    An admin who has chosen a password in Grafana keeps it.
    """
    previous = _stored(folder)
    password = given or previous or secrets.token_hex(24)
    path = data / "grafana.db"
    with closing(sqlite3.connect(path if path.exists() else ":memory:")) as database, database:
        for user, stored_hash, salt in _grafana_admins(database):
            if stored_hash in {_grafana_hash(each, salt) for each in {_GRAFANA_DEFAULT, previous} - {password, ""}}:
                database.execute("UPDATE user SET password = ? WHERE id = ?", (_grafana_hash(password, salt), user))
        _publish(folder / "password", password)


def _grafana_admins(database: sqlite3.Connection) -> list[tuple[int, str, str]]:
    """A database that Grafana has only begun to create has no table of users."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'user'").fetchone():
        return []
    return database.execute("SELECT id, password, salt FROM user WHERE is_admin AND salt IS NOT NULL").fetchall()


def _grafana_hash(password: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", password.encode(), salt.encode(), 10_000, 50).hex()


def _stored(folder: Path) -> str:
    path = folder / "password"
    return path.read_text(encoding="utf-8").rstrip("\n") if path.exists() else ""


def _publish(path: Path, line: str) -> None:
    replace_file(path, f"{line}\n".encode(), durable=True, mode=0o644)


def main() -> None:
    redis, grafana, grafana_data = map(Path, sys.argv[1:])
    try:
        set_redis_password(redis, os.environ.get("REDIS_PASSWORD"))
        set_grafana_password(grafana, grafana_data, os.environ.get("GRAFANA_PASSWORD"))
    except OSError as error:
        sys.exit(f"Error: Cannot store the passwords: {error}.")
    except sqlite3.Error as error:
        sys.exit(f"Error: Cannot set the password in Grafana's database: {error}. Repair or remove the volume grafana.")
    print("For the password of Grafana's user admin, run: docker compose exec grafana cat /grafana-password/password")


if __name__ == "__main__":
    main()
