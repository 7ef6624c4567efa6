import shutil

from draftmesh.shared.model_files import identity, open_model
from draftmesh.shared.model_files.identity import weights_id


def test_weights_are_known_by_their_content_and_read_once(tiny_chat_model, tmp_path, monkeypatch):
    def of(folder, quantize=None):
        return weights_id(open_model(str(folder)), quantize, tmp_path / "data")

    copy = shutil.copytree(tiny_chat_model, tmp_path / "copy")
    original = of(tiny_chat_model)
    assert of(copy) == original != of(copy, "q8_0")
    with monkeypatch.context() as patch:
        patch.delattr(identity, "file_checksum")
        assert of(copy) == original
    data = bytearray((copy / "model.safetensors").read_bytes())
    data[-1000] ^= 1
    (copy / "model.safetensors").write_bytes(data)
    shutil.copystat(tiny_chat_model / "model.safetensors", copy / "model.safetensors")
    assert of(copy) != original
