import msgspec

from draftmesh.cython_ext.draft.source_names import PREDICTED
from draftmesh.shared.wire import UNDRAFTED, GenerateRequest, Step


def test_a_gateway_from_before_heads_gets_only_sources_that_it_can_name():
    request = msgspec.convert({"prompt_ids": [1], "max_tokens": 1}, GenerateRequest)
    step = Step(tokens=[0] * 4, sources=[8, 7, 8 | PREDICTED, UNDRAFTED], drafted=[0, 8, 7 | PREDICTED])
    step.limit_sources(request.known_sources)
    assert (step.sources, step.drafted) == ([6, 7, 6 | PREDICTED, UNDRAFTED], [0, 6, 7 | PREDICTED])
