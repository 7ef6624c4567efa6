"""Chats as agents send them. Each part of one holds a word of the form PART0, which its prompt must hold too."""

import json

import msgspec

from draftmesh.services.gateway.generation.messages import Message


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(text, *numbers, **fields):
    calls = [
        {"id": f"call_{n}", "function": {"name": "read", "arguments": json.dumps({"path": f"PATH{n}"})}}
        for n in numbers
    ]
    return said("assistant", text, tool_calls=calls, **fields)


def result(number):
    return said("tool", f"RESULT{number}", tool_call_id=f"call_{number}")


SYSTEM, QUESTION, NEXT = said("system", "SYSTEM0"), said("user", "USER0"), said("user", "USER1")
ANSWER = said("assistant", "ANSWER0")
CHATS = {
    "a question": [SYSTEM, QUESTION],
    "two turns": [SYSTEM, QUESTION, ANSWER, NEXT],
    "a lone system message": [SYSTEM],
    "no user's turn": [SYSTEM, calling("", 0), result(0)],
    "a greeting first": [SYSTEM, ANSWER, QUESTION],
    "an empty answer": [QUESTION, said("assistant", ""), NEXT],
    "only reasoning": [QUESTION, said("assistant", "", reasoning_content="Hm."), NEXT],
    "an empty question": [said("user", ""), ANSWER, NEXT],
    "an empty result": [QUESTION, calling("", 0), result(0) | {"content": ""}],
    "repeated roles": [
        SYSTEM,
        said("system", "SYSTEM1"),
        QUESTION,
        NEXT,
        ANSWER,
        said("assistant", "ANSWER1"),
        said("user", "USER2"),
    ],
    "a later system message": [SYSTEM, QUESTION, ANSWER, said("system", "SYSTEM1"), NEXT],
    "a system message after a result": [SYSTEM, QUESTION, calling("", 0), result(0), said("system", "SYSTEM1")],
    "a result last": [SYSTEM, QUESTION, calling("", 0), result(0)],
    "parallel calls": [SYSTEM, QUESTION, calling("TEXT0", 0, 1, reasoning_content="Hm."), result(0), result(1)],
    "results in another order": [QUESTION, calling("", 0, 1), result(1), result(0)],
    "two rounds of calls": [SYSTEM, QUESTION, calling("TEXT0", 0), result(0), calling("TEXT1", 1), result(1)],
    "calls in an earlier turn": [SYSTEM, QUESTION, calling("TEXT0", 0, 1), result(0), result(1), ANSWER, NEXT],
    "text, then a call": [QUESTION, ANSWER, calling("", 0), result(0)],
    "a question after a result": [SYSTEM, QUESTION, calling("", 0), result(0), NEXT],
    "a call without a result": [QUESTION, calling("", 0), NEXT],
    "a result without its call": [SYSTEM, QUESTION, ANSWER, result(0), NEXT],
}
TOOL = {
    "name": "read",
    "description": "TOOL0",
    "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "description": "PARAMETER0"},
            "level": {"type": "integer", "enum": [1, 2], "default": 1},
            "mode": {"oneOf": [{"type": "boolean"}, {"type": "null"}], "default": None},
            "lines": {"type": ["array", "null"], "items": {"$ref": "#/$defs/line"}},
            "anything": {},
        },
        "required": ["path"],
        "$defs": {"line": {"type": "integer"}},
    },
}


def messages_of(chat):
    return msgspec.convert(chat, list[Message])
