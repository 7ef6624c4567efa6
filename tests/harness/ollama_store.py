"""Models in the layout in which `ollama create` 0.24 stores them."""

import hashlib
import json

CHATML = "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


def store_model(store, place, gguf, config=None, **layers):
    """`place` is HOST/NAMESPACE/MODEL/TAG. A layer is bytes, text, or else a value for JSON. Returns the manifest."""

    def layer(media_type, content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    layers = ({"model": gguf.read_bytes()} if gguf else {}) | layers
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": layer("application/vnd.docker.container.image.v1+json", {"model_format": "gguf"} | (config or {})),
        "layers": [layer(f"application/vnd.ollama.image.{kind}", each) for kind, each in layers.items()] or None,
    }
    (path := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path
