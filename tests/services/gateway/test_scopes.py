"""kv-index scores a prompt for any caller who names its scope, so nobody outside the mesh can name a private one."""

import hashlib
import json

from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.settings import ServiceStoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import OPERATOR
from tests.harness.calls import answer, call
from tests.harness.processes import until

PAIRS = [
    (OPERATOR, None),
    (OPERATOR, "a"),
    ("a", None),
    ("a", "None"),
    ("a", "b"),
    ("ab", None),
    ("a", "bc"),
    ("ab", "c"),
]
TENANT_KEY, ADMIN_KEY = "key-of-the-tenant-acme", "key-of-the-operator"


def names(secret, has_keys=True):
    return [Scopes(secret, has_keys).of(*pair) for pair in PAIRS]


async def test_the_gateways_of_one_mesh_agree_and_no_other_does(tmp_path):
    first, second, stranger = (MeshSecret(ServiceStoreSettings(data_dir=str(tmp_path / name))) for name in "abc")
    # Before the store has answered, each gateway keys its scopes with a random secret of its own.
    assert len({*names(first), *names(second), ""}) == 2 * len(PAIRS) + 1
    async with open_store(ServiceStoreSettings(data_dir=str(tmp_path / "store"))) as store:
        await first.refresh(store)
        await second.refresh(store)
    assert names(first) == names(second)
    assert not set(names(first)) & set(names(stranger))
    assert names(first, has_keys=False) == ["", *names(first)[1:]]


async def test_a_damaged_copy_of_the_secret_is_no_key(tmp_path):
    settings = ServiceStoreSettings(data_dir=str(tmp_path))
    async with open_store(settings) as store:
        await MeshSecret(settings).refresh(store)
    [copy] = (tmp_path / "secrets").iterdir()
    copy.write_bytes(bytes(64))  # A crash can leave a file's length without its content.
    assert names(MeshSecret(settings)) != names(MeshSecret(settings))


async def test_kv_index_confirms_no_guess_at_a_private_prompt(start_cluster, tmp_path):
    (tmp_path / "keys").write_text(f"acme {TENANT_KEY}")
    flags = ["--api-keys-file", tmp_path / "keys", "--admin-key", ADMIN_KEY]
    cluster = await start_cluster(kv_index=True, gateway_flags=flags)
    scopes = Scopes(MeshSecret(ServiceStoreSettings(data_dir=str(cluster.folder / "data"))), has_keys=True)
    for tenant, key, prompt in ("acme", TENANT_KEY, [70] * 40), (OPERATOR, ADMIN_KEY, [71] * 40):

        async def scores(salt, prompt=prompt):
            body = {"model": "tiny", "token_ids": prompt, "cache_salt": salt}
            return (await call(cluster.kv_index, "POST", "/v1/score", json=body))["scores"]

        await answer(cluster.gateway, prompt=prompt, key=key)
        await until(lambda tenant=tenant, scores=scores: scores(scopes.of(tenant, None)), "the prompt to be indexed")
        unkeyed = hashlib.sha256(json.dumps([tenant, None], separators=(",", ":")).encode()).hexdigest()
        assert [await scores(guess) for guess in (None, tenant, unkeyed)] == [{}, {}, {}]
