"""A request's whole conversation, with what it refers to taken from the memory of recent responses."""

from collections.abc import Sequence

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import MAX_BODY_BYTES
from draftmesh.services.gateway.api.fields import MAX_MESSAGES
from draftmesh.services.gateway.api.responses.items import InputItem
from draftmesh.services.gateway.api.responses.memory import ResponseMemory

_ITEM = msgspec.json.Decoder(InputItem)
_WHY_UNKNOWN = "This server remembers only recent responses, and none that had `store: false`; send the whole"


class History:
    def __init__(self, memory: ResponseMemory, previous_response_id: str | None, given: Sequence[InputItem]) -> None:
        self.encoded = [] if previous_response_id is None else _previous(memory, previous_response_id)
        """The JSON of each item, as the memory keeps it."""
        self.encoded += [
            _referenced(memory, item.id or "") if item.kind == "item_reference" else msgspec.json.encode(item)
            for item in given
        ]
        # A short request could otherwise refer to one large item thousands of times.
        if len(self.encoded) > MAX_MESSAGES or sum(map(len, self.encoded)) > MAX_BODY_BYTES:
            message = f"The conversation may have at most {MAX_MESSAGES} items, in {MAX_BODY_BYTES} bytes."
            raise DraftmeshError(message, param="input", code="context_length_exceeded")
        self.items = list(map(_ITEM.decode, self.encoded))


def _previous(memory: ResponseMemory, response_id: str) -> list[bytes]:
    if response_id.startswith("resp_") and (items := memory.get(response_id)) is not None:
        return items
    message = f"Previous response with id {response_id!r} not found. {_WHY_UNKNOWN} conversation as `input`."
    raise DraftmeshError(message, param="previous_response_id", code="previous_response_not_found")


def _referenced(memory: ResponseMemory, item_id: str) -> bytes:
    if not item_id.startswith("resp_") and (items := memory.get(item_id)):
        return items[0]
    raise DraftmeshError(f"Item with id {item_id!r:.256} not found. {_WHY_UNKNOWN} item.", param="input")
