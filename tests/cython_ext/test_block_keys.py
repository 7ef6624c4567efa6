import random
from array import array

import pytest

from draftmesh.cython_ext.kv.block_keys import block_keys, root_key
from draftmesh.errors import DraftmeshError
from tests.cython_ext.block_reference import reference_keys

GRANITE = "ibm-granite/granite-3.1-8b-instruct"


@pytest.mark.parametrize(
    ("seed", "model", "block_size", "salt", "tokens", "keys"),
    [
        ("", "m", 4, None, range(1, 10), [14686617092727577033, 9856792211163113858]),
        ("", "m", 16, None, range(16), [7711063176051622293]),
        ("42", "m", 6, None, [23, 24, 255, 256, 65535, 65536], [8801862802808035129]),
        ("", "m", 4, "tenant-a", range(1, 9), [6039877359522808157, 11399821565797804721]),
        ("", GRANITE, 4, None, [8197, 438, 322, 18926, 432, 45600, 49], [1334984470577408192]),
    ],
)
def test_keys_equal_llm_ds(seed, model, block_size, salt, tokens, keys):
    assert list(block_keys(tokens, root_key(model, seed), block_size, salt)) == keys


def test_root_equals_llm_ds():
    assert root_key("m") == 11374735546233341228


def test_keys_equal_those_of_cbor2_at_every_width():
    rng = random.Random(0)
    for _ in range(300):
        seed, model, salt = ("".join(rng.choices("a\0é漢", k=rng.choice([0, 3, 12, 24, 300]))) for _ in range(3))
        block_size = rng.choice([1, 2, 16, 23, 24, 255, 256])
        tokens = [rng.getrandbits(rng.choice([4, 5, 8, 9, 16, 17, 32])) for _ in range(rng.randrange(4 * block_size))]
        keys = block_keys(array("I", tokens), root_key(model, seed), block_size, salt)
        assert list(keys) == reference_keys(tokens, model, block_size, seed, salt)


@pytest.mark.parametrize("token", [-1, 2**32, 1.0, "1"])
def test_a_token_that_does_not_fit_is_refused(token):
    with pytest.raises(DraftmeshError, match="Token ids must be integers"):
        block_keys([1, token], root_key("m"), 2)
