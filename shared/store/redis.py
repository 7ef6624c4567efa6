"""The store in Redis 7 or later, for several hosts. docs/reference/storage.md has the layout.

A command that timed out is sent again, and the first may still run. Every write here must therefore be safe when it is
repeated or arrives late.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import structlog
import xxhash
from redis import exceptions
from redis.asyncio import Redis

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store import base
from draftmesh.shared.store.base import (
    Artifact,
    Artifacts,
    CorpusKey,
    HeadManifest,
    Manifest,
    Pointer,
    Store,
    Stored,
    safe_id,
)
from draftmesh.shared.store.redis_client import PasswordFileError, redis_client
from draftmesh.shared.wire import WorkerInfo

# With Redis's own header a chunk fills one 1 MiB allocation. A chunk of exactly 1 MiB would take a quarter more memory.
CHUNK_BYTES = (1 << 20) - 64
RETIRED_TTL_S = 30
"""How long a replaced snapshot stays for workers that are still copying it."""
_LAYOUT_KEY = "draftmesh:layout"
_SECRET_KEY = "draftmesh:secret"
_SCAN_STEPS = 5
_FSYNC_TIMEOUT_MS = 4000

log = structlog.get_logger()

# `allow-oom` lets heartbeats through when Redis is full, so that the workers do not look dead.
_HEARTBEAT = """#!lua flags=allow-oom
local roster, worker, urls = unpack(KEYS)
local info, ttl_ms, url, forget_ms = unpack(ARGV)
local now_ms = redis.call('TIME')[1] * 1000
redis.call('SET', worker, info, 'PX', ttl_ms)
redis.call('ZADD', roster, now_ms + ttl_ms + 1000, worker)
redis.call('ZREMRANGEBYSCORE', roster, '-inf', now_ms)
redis.call('ZADD', urls, now_ms + forget_ms, url)
redis.call('ZREMRANGEBYSCORE', urls, '-inf', now_ms)
"""

_OFFER_SECRET = """#!lua flags=allow-oom
if (redis.call('GET', KEYS[1]) or '') == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2]) end
return redis.call('GET', KEYS[1])
"""

# Compare-and-swap: replaces a pointer only if it is still byte for byte what was read. A new value of '' removes it.
_SWAP = """#!lua flags=allow-oom
local corpus, old, new = unpack(ARGV)
if redis.call('HGET', KEYS[1], corpus) ~= old then return 0 end
if new == '' then redis.call('HDEL', KEYS[1], corpus) else redis.call('HSET', KEYS[1], corpus, new) end
return 1
"""

_STAGE = """#!lua
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
"""

_CURRENT_VERSION = """#!lua flags=allow-oom
local function version_and_generation(pointers, corpus)
    local pointer = cjson.decode(redis.call('HGET', pointers, corpus) or '{}')
    return type(pointer.manifest) == 'table' and pointer.manifest.version or '', pointer.generation or ''
end
"""

# Renaming the staged key protects the published snapshot from a late `_STAGE`, and from a publisher that deletes its
# staged key after a timeout.
_COMMIT = f"""{_CURRENT_VERSION}
local pointers, staged, snapshot, replaced, retired = unpack(KEYS)
local corpus, pointer, version, replaces, generation, chunks, retired_ttl_s = unpack(ARGV)
local current, current_generation = version_and_generation(pointers, corpus)
local whole = redis.call('HLEN', staged) == tonumber(chunks)
local recorded = redis.call('HEXISTS', pointers, corpus) == 1
local forgotten = replaces == version and not recorded
if recorded and current_generation ~= generation then return 'conflict' end
if current ~= version and current ~= replaces and not forgotten then return 'conflict' end
if current ~= version and not whole then return 'incomplete' end
if whole then
    redis.call('RENAME', staged, snapshot)
    redis.call('PERSIST', snapshot)
end
if current ~= version and not forgotten then
    for _, older in ipairs(redis.call('SMEMBERS', retired)) do
        if redis.call('EXISTS', older) == 0 then redis.call('SREM', retired, older) end
    end
    if redis.call('EXPIRE', replaced, retired_ttl_s) == 1 then
        redis.call('SADD', retired, replaced)
        redis.call('EXPIRE', retired, retired_ttl_s)
    end
end
redis.call('HSET', pointers, corpus, pointer)  -- Also on a repeat, which gives WAITAOF a write to wait for.
return 'published'
"""

_DELETE = f"""{_CURRENT_VERSION}
local pointers, snapshot, retired = unpack(KEYS)
local corpus, pointer, version, generation = unpack(ARGV)
local current, current_generation = version_and_generation(pointers, corpus)
if current ~= version or current_generation ~= generation then return 0 end
redis.call('HSET', pointers, corpus, pointer)
redis.call('UNLINK', snapshot, retired, unpack(redis.call('SMEMBERS', retired)))
return 1
"""


def _key(model_name: str, *parts: str) -> str:
    """Builds a Redis key. The hash tag in braces keeps a model's keys in one slot, as a Lua script requires."""
    return ":".join(("draftmesh", f"{{{safe_id(model_name)}}}", *parts))


def _worker_key(info: WorkerInfo) -> str:
    return _key(info.model_name, "worker", safe_id(info.url))


def _chunk_count(manifest: Artifact) -> int:
    return -(-manifest.snapshot_bytes // CHUNK_BYTES)


class _RedisArtifacts(Artifacts[Stored]):
    def __init__(self, kind: type[Stored], redis: Redis, place: str, *prefix: str) -> None:
        super().__init__(kind)
        # The client's annotations give every reply as a union of its synchronous and asynchronous forms.
        self._redis: Any = redis
        self._place, self._prefix = place, prefix

    async def pointers(self, model_name: str) -> list[Pointer[Stored]]:
        async with self._operation():
            return [pointer for _, pointer in (await self._read_pointers(model_name)).values() if pointer]

    async def update_flags(self, manifest: Stored, **flags: bool) -> Stored | None:
        key = manifest.key
        async with self._operation():
            while True:
                record, pointer = (await self._read_pointers(key.model_name)).get(key.id, (b"", None))
                if not (pointer and pointer.manifest and pointer.manifest.version == manifest.version):
                    return None
                amended = msgspec.structs.replace(pointer.manifest, **flags)
                if await self._swap(key, record, Pointer(key, amended, pointer.generation)):
                    return amended

    async def every_key(self) -> list[CorpusKey]:
        pattern = ":".join(["draftmesh", "{*}", *self._prefix, "pointers"])
        async with self._operation():
            names = {name.decode() async for name in self._redis.scan_iter(pattern, count=1000)}
            pointers = [pointer for name in names for _, pointer in (await self._read_hash(name)).values()]
        return sorted(pointer.key for pointer in pointers if pointer and pointer.manifest)

    async def publish(self, manifest: Stored, snapshot: Path, *, replaces: str | None, generation: str = "") -> None:
        # The staged key has a random part, because several workers may restore the same version at once.
        staged = self._key(manifest.key.model_name, "staged", manifest.version, os.urandom(4).hex())
        async with self._operation():
            server = await self._server_info()
            self._check_room(server, manifest)
            try:
                await self._redis.set(_LAYOUT_KEY, base.LAYOUT, nx=True)
                await self._stage(staged, snapshot)
                await self._clear_if_damaged(manifest.key, None)
                await self._commit(staged, manifest, replaces, generation, server)
            finally:
                with suppress(exceptions.RedisError):  # If this fails, the staged key expires by itself.
                    await self._redis.unlink(staged)

    async def delete(self, key: CorpusKey, *, only: str | None = None, generation: str = "") -> bool:
        tombstone: Pointer[Stored] = Pointer(key, None, generation)
        async with self._operation():
            if existed := not only and await self._clear_if_damaged(key, tombstone):
                await self._remove_orphans(key.model_name)
        while (old := await self.pointer(key) or Pointer(key, None)) != tombstone:
            version = old.manifest.version if old.manifest else ""
            if only and version != only:
                return False
            existed = existed or bool(version)
            keys = self._key(key.model_name, "pointers"), self._key(key.model_name, "snapshot", version)
            arguments = key.id, base.encode_pointer(tombstone), version, old.generation
            async with self._operation():
                if await self._redis.eval(_DELETE, 3, *keys, self._retired_key(key), *arguments):
                    break
        return existed

    async def restore_tombstone(self, tombstone: Pointer[Stored]) -> None:
        key = tombstone.key
        async with self._operation():
            await self._clear_if_damaged(key, None)
            await self._redis.hsetnx(self._key(key.model_name, "pointers"), key.id, base.encode_pointer(tombstone))

    async def _download(self, manifest: Stored, destination: Path) -> bool:
        key = self._key(manifest.key.model_name, "snapshot", manifest.version)
        async with self._operation():
            with destination.open("wb") as file:
                for index in range(_chunk_count(manifest)):
                    if (chunk := await self._redis.hget(key, index)) is None:
                        return False
                    await asyncio.to_thread(file.write, chunk)
        return True

    async def _checksum(self, manifest: Stored) -> str | None:
        key, digest = self._key(manifest.key.model_name, "snapshot", manifest.version), xxhash.xxh3_128()
        async with self._operation():
            for index in range(_chunk_count(manifest)):
                if (chunk := await self._redis.hget(key, index)) is None:
                    return None
                digest.update(chunk)
        return digest.hexdigest()

    def _key(self, model_name: str, *parts: str) -> str:
        return _key(model_name, *self._prefix, *parts)

    def _retired_key(self, key: CorpusKey) -> str:
        """Returns the key of the set of replaced snapshots that have not expired, which a deletion removes too."""
        return self._key(key.model_name, "retired", key.id)

    async def _read_pointers(self, model_name: str) -> dict[str, tuple[bytes, Pointer[Stored] | None]]:
        """Returns, by `CorpusKey.id`, each raw record and its decoded pointer, which is None if it is damaged."""
        return await self._read_hash(self._key(model_name, "pointers"))

    async def _read_hash(self, key: str) -> dict[str, tuple[bytes, Pointer[Stored] | None]]:
        records = {field.decode(errors="replace"): record for field, record in (await self._redis.hgetall(key)).items()}
        return {name: (record, self._decode_pointer(record, name, f"{key} {name}")) for name, record in records.items()}

    async def _swap(self, key: CorpusKey, record: bytes, pointer: Pointer[Stored] | None) -> bool:
        new = base.encode_pointer(pointer) if pointer else ""
        return bool(await self._redis.eval(_SWAP, 1, self._key(key.model_name, "pointers"), key.id, record, new))

    async def _clear_if_damaged(self, key: CorpusKey, replacement: Pointer[Stored] | None) -> bool:
        """Replaces the pointer if it is damaged, since the scripts that publish and delete could not parse it."""
        found = (await self._read_pointers(key.model_name)).get(key.id)
        return found is not None and found[1] is None and await self._swap(key, found[0], replacement)

    async def _remove_orphans(self, model_name: str) -> None:
        """Deletes the snapshots that no pointer names, unless a pointer is damaged.

        The snapshots are listed before the pointers are read, so that one published in between is not deleted.
        """
        snapshots = {key.decode() async for key in self._redis.scan_iter(self._key(model_name, "snapshot", "*"), 1000)}
        pointers = [pointer for _, pointer in (await self._read_pointers(model_name)).values()]
        snapshots -= {self._key(model_name, "snapshot", p.manifest.version) for p in pointers if p and p.manifest}
        if snapshots and None not in pointers:
            await self._redis.unlink(*snapshots)

    @asynccontextmanager
    async def _operation(self) -> AsyncIterator[None]:
        try:
            base.check_layout(await self._redis.get(_LAYOUT_KEY), self._place)
            yield
        except exceptions.OutOfMemoryError:
            raise self._unusable("is full; raise its maxmemory") from None
        except exceptions.ReadOnlyError:
            # After a failover the address leads to the new primary, but open connections stay with the old one.
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            raise self._unusable("is a read-only replica; try again shortly, or give --redis-url the primary") from None
        except exceptions.AuthenticationError:
            advice = "check the password in --redis-url, or restart Redis if it has been given a new one"
            raise self._unusable(f"refused the credentials; {advice}") from None
        except PasswordFileError as error:
            raise self._unusable(f"needs the password_file of --redis-url, but {error}") from None
        except exceptions.BusyLoadingError:
            raise self._unusable("is still loading its data; try again shortly") from None
        except (exceptions.ConnectionError, exceptions.TimeoutError):
            raise self._unusable("does not answer; check that it is running and that --redis-url is right") from None
        except exceptions.RedisError as error:
            raise self._unusable(f"refused a command: {str(error).rstrip('.')}") from None

    def _unusable(self, problem: str) -> DraftmeshError:
        return DraftmeshError(f"Redis at {self._place} {problem}.", status=503)

    async def _server_info(self) -> dict[str, Any]:
        try:
            server: dict[str, Any] = await self._redis.info()
        except exceptions.ResponseError:  # Hosted servers may forbid INFO.
            server = {}
        if "maxmemory_policy" not in server:
            log.warning("cannot read Redis's maxmemory-policy; make sure that it is noeviction", redis=self._place)
        if server.get("aof_enabled") == 0:
            log.warning(f"Redis runs without appendonly, so a crash can lose this {self.kind.noun}", redis=self._place)
        return server

    def _check_room(self, server: dict[str, Any], manifest: Stored) -> None:
        if (policy := server.get("maxmemory_policy", "noeviction")) != "noeviction":
            raise self._unusable(f"has maxmemory-policy {policy}, which drops corpora silently; set it to noeviction")
        if limit := server.get("maxmemory"):
            free_bytes = max(limit - server["used_memory"], 0)
            if manifest.snapshot_bytes > free_bytes:
                raise self._unusable(
                    f"has {free_bytes:,} bytes free and the snapshot needs {manifest.snapshot_bytes:,} beside the "
                    "version that it replaces; raise its maxmemory"
                )

    async def _stage(self, staged: str, snapshot: Path) -> None:
        with snapshot.open("rb") as file:
            index = 0
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                await self._redis.eval(_STAGE, 1, staged, index, chunk, int(base.STAGING_TTL_S * 1000))
                index += 1

    async def _commit(
        self, staged: str, manifest: Stored, replaces: str | None, generation: str, server: dict[str, Any]
    ) -> None:
        key, old = manifest.key, replaces or ""
        snapshots = (self._key(key.model_name, "snapshot", version) for version in (manifest.version, old))
        keys = self._key(key.model_name, "pointers"), staged, *snapshots, self._retired_key(key)
        pointer = base.encode_pointer(Pointer(key, manifest, generation))
        # A pipeline keeps both commands on one connection, because WAITAOF waits only for that connection's writes.
        pipeline = self._redis.pipeline(transaction=False)
        versions = manifest.version, old, generation
        pipeline.eval(_COMMIT, 5, *keys, key.id, pointer, *versions, _chunk_count(manifest), RETIRED_TTL_S)
        if server.get("aof_enabled") and tuple(map(int, str(server["redis_version"]).split(".")[:2])) >= (7, 2):
            pipeline.waitaof(1, 0, _FSYNC_TIMEOUT_MS)
        outcome, *synced = replies = await pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        if outcome == b"conflict":
            raise manifest.lost_race()
        if outcome == b"incomplete":
            raise self._unusable(f"lost part of the snapshot during the upload; {manifest.remedy}")
        if synced and not synced[0][0]:
            raise self._unusable("serves the new version but has not confirmed that it is on disk; check its disk")


class RedisStore(_RedisArtifacts[Manifest], Store):
    reconnect_s = 2.0

    def __init__(self, url: str) -> None:
        redis, place = redis_client(url)
        super().__init__(Manifest, redis, place)
        self.heads = _RedisArtifacts(HeadManifest, redis, place, "heads")
        self._rosters: set[str] = set()
        self._cursor = 0

    async def secret(self, offered: str) -> str:
        async with self._operation():
            if found := base.read_secret(stored := await self._redis.get(_SECRET_KEY)):
                return found
            return (
                base.read_secret(await self._redis.eval(_OFFER_SECRET, 1, _SECRET_KEY, stored or "", offered))
                or offered
            )

    async def replace_secret(self, secret: str) -> None:
        async with self._operation():
            await self._redis.set(_SECRET_KEY, secret)

    async def heartbeat(self, info: WorkerInfo) -> None:
        keys = _key(info.model_name, "workers"), _worker_key(info), _key(info.model_name, "urls")
        arguments = msgspec.json.encode(info), int(base.HEARTBEAT_TTL_S * 1000), info.url, base.FORGET_WORKER_S * 1000
        async with self._operation():
            await self._redis.eval(_HEARTBEAT, 3, *keys, *arguments)

    async def leave(self, info: WorkerInfo) -> None:
        async with self._operation():
            await self._redis.unlink(_worker_key(info))

    async def workers(self, model_name: str) -> list[WorkerInfo]:
        async with self._operation():
            return await self._live_workers(_key(model_name, "workers"))

    async def every_worker(self) -> list[WorkerInfo]:
        """No key lists the models. Each call goes on with a scan for their rosters, so its cost has a bound."""
        async with self._operation():
            for _ in range(_SCAN_STEPS):
                self._cursor, found = await self._redis.scan(self._cursor, "draftmesh:{*}:workers", count=1000)
                self._rosters.update(roster.decode() for roster in found)
                if not self._cursor:
                    break
            workers = [worker for roster in list(self._rosters) for worker in await self._live_workers(roster)]
        return sorted(workers, key=lambda info: info.url)

    async def _live_workers(self, roster: str) -> list[WorkerInfo]:
        keys = await self._redis.zrange(roster, 0, -1)
        records = zip(keys, await self._redis.mget(keys), strict=True) if keys else ()
        live = (self._decode(record, WorkerInfo, key.decode()) for key, record in records if record)
        return sorted(filter(None, live), key=lambda info: info.url)

    async def last_worker_urls(self, model_name: str) -> list[str]:
        async with self._operation():
            return sorted(
                url.decode(errors="replace") for url in await self._redis.zrange(_key(model_name, "urls"), 0, -1)
            )

    async def aclose(self) -> None:
        await self._redis.aclose()
