"""A gateway with a scripted worker, called with plain JSON in any dialect."""

import json

import anthropic
import openai
import pydantic

from tests.harness.tool_models import steps_of

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
DIALECTS = [CHAT, RESPONSES, MESSAGES]
_SDK_MODELS = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}
_VALIDATORS = {path: list(map(pydantic.TypeAdapter, models)) for path, models in _SDK_MODELS.items()}


def user(content):
    return {"role": "user", "content": content}


def body_of(path, *messages, **fields):
    return {"input" if path == RESPONSES else "messages": list(messages)} | (
        {"max_tokens": 99} | fields if path == MESSAGES else fields
    )


class Gateway:
    def __init__(self, client, worker, tokenizer):
        self.client, self.worker, self.tokenizer = client, worker, tokenizer
        self.says("</think>Yes.")

    def says(self, text, **options):
        self.worker.script = steps_of(self.tokenizer, text, **options)

    @property
    def prompt(self):
        """The prompt of the latest request."""
        return self.tokenizer.decode(self.worker.requests[-1].prompt_ids, skip_special_tokens=False)

    async def post(self, path, body, key=""):
        """Returns the answer or a stream's events, once the dialect's SDK has validated them."""
        response = await self.client.post(path, json=body, headers={"x-api-key": key})
        text = await response.text()
        assert response.status == 200, text
        is_stream = bool(body.get("stream"))
        lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")] if is_stream else [text]
        for line in lines if path in _VALIDATORS else ():
            _VALIDATORS[path][is_stream].validate_json(line, strict=True)
        return list(map(json.loads, lines)) if is_stream else json.loads(text)

    async def prompt_for(self, path, *messages, **fields):
        await self.post(path, body_of(path, *messages, **fields))
        return self.prompt

    async def refusal(self, path, body, key="", status=400):
        response = await self.client.post(path, json=body, headers={"x-api-key": key})
        assert response.status == status, await response.text()
        return (await response.json())["error"]
