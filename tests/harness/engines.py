"""Stand-ins for SGLang and vLLM pods, which answer in those engines' stream formats."""

import json

from aiohttp import web

from tests.harness.scripted import MODEL


class MockEngine:
    """`kind` is vllm, sglang, or sglang-incremental. It outputs `bursts` of token ids, the last being an end token."""

    def __init__(self, kind, bursts, tokenizer):
        self.kind, self.bursts = kind, bursts
        self.flavour = kind.split("-")[0]
        self.edit = lambda events: events
        self.requests = []
        self.tokenizer = tokenizer
        self.honours_salt = True
        self.flush_answer = {"success": True}
        self._probed = set()
        self.app = web.Application()
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/health", self._ok)
        self.app.router.add_post("/reset_prefix_cache" if kind == "vllm" else "/flush_cache", self._flush)
        self.app.router.add_post("/tokenize", self._tokenize)
        self.app.router.add_post("/v1/completions" if kind == "vllm" else "/generate", self._generate)

    async def _ok(self, request):
        return web.Response()

    async def _flush(self, request):
        return web.json_response(self.flush_answer) if self.kind == "vllm" else web.Response(text="Cache flushed.")

    async def _tokenize(self, request):
        return web.json_response({"tokens": self.tokenizer.encode((await request.json())["prompt"]).ids})

    async def _models(self, request):
        return web.json_response({"object": "list", "data": [{"id": MODEL, "max_model_len": 64}]})

    async def _generate(self, request):
        body, stream = await request.json(), self._vllm if self.kind == "vllm" else self._sglang
        if (body["cache_salt"] or "").startswith("probe-"):  # The gateway's check of salts meets a real prefix cache.
            key = tuple(body.get("prompt") or body["input_ids"]), self.honours_salt and body["cache_salt"]
            events = list(stream(cached=16 * (key in self._probed)))
            self._probed.add(key)
        else:
            self.headers = request.headers
            self.requests.append(body)
            events = self.edit(list(stream(cached=2)))
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    def _vllm(self, cached):
        for burst in self.bursts:
            reason = "stop" if burst is self.bursts[-1] else None
            yield {"choices": [{"index": 0, "text": "?", "token_ids": burst, "finish_reason": reason}], "usage": None}
        yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _sglang(self, cached):
        ids = []
        for burst in self.bursts:
            ids = ids + burst
            reason = {"type": "stop", "matched": ids[-1]} if burst is self.bursts[-1] else None
            meta = {"completion_tokens": len(ids), "cached_tokens": cached, "finish_reason": reason}
            yield {"text": None, "output_ids": ids if self.kind == "sglang" else burst, "meta_info": meta}
