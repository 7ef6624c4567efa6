"""A mock of Grafana's login. As there, the configured password counts only when the database is created."""

import hashlib
import os
import secrets
import signal
import sqlite3
import sys
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

DATABASE = Path("/var/lib/grafana/grafana.db")


def hashed(password, salt):
    return hashlib.pbkdf2_hmac("sha256", password.encode(), salt.encode(), 10_000, 50).hex()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        credentials = b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        login, _, password = credentials.partition(":")
        user = database.execute("SELECT password, salt FROM user WHERE login = ?", [login]).fetchone()
        self.send_response(
            200 if self.path == "/api/health" or (user and user[0] == hashed(password, user[1])) else 401
        )
        self.end_headers()


first = os.environ.get("GF_SECURITY_ADMIN_PASSWORD")
if path := os.environ.get("GF_SECURITY_ADMIN_PASSWORD__FILE"):
    assert not first, "Grafana's entry point refuses the two variables together."
    first = Path(path).read_text().rstrip("\n")
is_new, database = not DATABASE.exists(), sqlite3.connect(DATABASE)
if is_new:
    DATABASE.chmod(0o640)
    salt = secrets.token_hex(5)
    with database:
        database.execute("CREATE TABLE user (id INTEGER PRIMARY KEY, login, password, salt)")
        database.execute("INSERT INTO user VALUES (1, 'admin', ?, ?)", [hashed(first, salt), salt])
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
HTTPServer(("", 3000), Handler).serve_forever()
