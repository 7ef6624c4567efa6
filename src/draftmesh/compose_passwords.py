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

_PUBLIC_REDIS, _PUBLIC_GRAFANA = "draftmesh-local", "admin"  # Earlier releases had these defaults.


def set_redis_password(folder: Path, given: str | None) -> None:
    """Redis reads it from `redis.conf`, because every user of the host can see a container's command line."""
    password = _choose(given, _stored(folder), _PUBLIC_REDIS)
    escaped = "".join(f"\\x{byte:02x}" for byte in password.encode())
    _publish(folder / "password", password)
    _publish(folder / "redis.conf", f'requirepass "{escaped}"')


def set_grafana_password(folder: Path, data: Path, given: str | None) -> bool:
    """Grafana reads the file only when it creates its database, so an existing database is changed here.

    Returns False if the admin keeps a password of their own, which only a newly given one replaces.
    """
    previous = _stored(folder)
    password = _choose(given, previous, _PUBLIC_GRAFANA)
    path, applies = data / "grafana.db", True
    with closing(sqlite3.connect(path if path.exists() else ":memory:")) as database, database:
        if admin := _grafana_admin(database):
            stored_hash, salt = admin
            is_ours = stored_hash in {_grafana_hash(each, salt) for each in (_PUBLIC_GRAFANA, previous, password)}
            applies = is_ours or bool(given and given != previous)
            if applies and stored_hash != (new_hash := _grafana_hash(password, salt)):
                database.execute("UPDATE user SET password = ? WHERE id = 1", [new_hash])
        _publish(folder / "password", password)
    return applies


def _choose(given: str | None, previous: str, public: str) -> str:
    if given == public:
        print(f"Warning: The password {public} is public. Unset its variable to get a random one.", file=sys.stderr)
    return given or (previous if previous not in ("", public) else secrets.token_hex(24))


def _grafana_admin(database: sqlite3.Connection) -> tuple[str, str] | None:
    """Returns the hash and salt of the user that Grafana made. A database that it has only begun has no users."""
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'user'").fetchone():
        return None
    admin: tuple[str, str] | None = database.execute("SELECT password, salt FROM user WHERE id = 1").fetchone()
    return admin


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
        applies = set_grafana_password(grafana, grafana_data, os.environ.get("GRAFANA_PASSWORD"))
    except OSError as error:
        sys.exit(f"Error: Cannot store the passwords: {error}.")
    except sqlite3.Error as error:
        sys.exit(f"Error: Cannot set the password in Grafana's database: {error}. Repair or remove the volume grafana.")
    if applies:
        print("For the password of Grafana's admin, run: docker compose exec grafana cat /grafana-password/password")
    else:
        print("Grafana's admin keeps the password that was chosen for it. A new GRAFANA_PASSWORD would replace that.")


if __name__ == "__main__":
    main()
