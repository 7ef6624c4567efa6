from draftmesh.cli.greeting import greeting
from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.prefix_folder import DiskCacheSettings
from draftmesh.shared.store.base import CorpusKey, Manifest


def corpus(name, tenant="", model="a", **flags):
    unread = {"created": 0, "snapshot_bytes": 0, "snapshot_checksum": "", "tokens_sha256": "", "documents": 1}
    key = CorpusKey(model_name=model, tenant=tenant, name=name)
    return Manifest(key=key, version="0" * 32, tokens=1200, tokenizer_fingerprint="", **unread, **flags)


def greet(*corpora, has_tenants, models="a", **more):
    options = {"has_keys": has_tenants, "learn": False, "examples_in": None, "could_use_kernels": False, "stored": []}
    offers = [Offer(name=name, path="") for name in models]
    return greeting("", offers, corpora=corpora, has_tenants=has_tenants, **options, **more)


def test_corpora_are_listed_and_those_that_no_tenant_drafts_from_are_pointed_out():
    corpora = corpus("docs"), corpus("faq", shared=True), corpus("learned"), corpus("secret", "ann")
    text = greet(*corpora, has_tenants=True)
    assert "corpora: 'docs' (1,200 tokens), 'faq' (1,200 tokens), 'learned' (1,200 tokens), 1 of tenants.\n" in text
    assert "With keys, no tenant drafts from 'docs';" in text
    assert "secret" not in text
    assert "tenant" not in greet(*corpora, has_tenants=False) + greet(corpora[1], has_tenants=True)
    assert "corpora" not in greet(has_tenants=True)


def test_each_model_has_a_line_of_bounded_length():
    text = greet(corpus("docs"), *(corpus(f"c{n}", model="b") for n in range(50)), has_tenants=False, models="ab")
    assert "\na drafts from these corpora: 'docs' (1,200 tokens).\nb drafts" in text
    assert "'c7' (1,200 tokens), 42 more.\n" in text


def test_the_command_that_erases_the_disk_cache_can_be_pasted():
    text = greet(has_tenants=False, disk=DiskCacheSettings(cache_dir="/my cache"))
    assert "`draftmesh cache clear --cache-dir '/my cache'`" in text
