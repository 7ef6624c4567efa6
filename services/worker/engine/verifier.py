"""Turns a tree's logits into output, exactly as decoding one token at a time would."""

from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.runners.output import SequenceOutput
from draftmesh.services.worker.sampling.logprobs import logprobs_of
from draftmesh.services.worker.sequence import Sequence
from draftmesh.shared.wire import UNDRAFTED, Step


def score_prompt(sequence: Sequence, output: SequenceOutput) -> None:
    """Extends the prompt's logprobs.

    `output` starts at the first position that has none, and may end before the prompt does.
    """
    if not sequence.unscored:
        return
    request = sequence.request
    for row in output.logits[: sequence.unscored]:
        token = request.prompt_ids[len(sequence.prompt_logprobs) + 1]
        sequence.prompt_logprobs.append(logprobs_of(row, token, request.logprobs or 0))


def verify(sequence: Sequence, tree: Tree, output: SequenceOutput, step: Step) -> list[int]:
    """Samples at the root, then at each child that matches the sampled token. Appends to `sequence` and `step`.

    `output` has the root's row and then one for each node. Returns the nodes that were kept.
    """
    request = sequence.request
    children = {edge: node for node, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
    if sequence.admission and sequence.output_length == len(request.output_ids):
        step.cached_tokens, step.queued_s = sequence.admission.cached_tokens, sequence.admission.queued_s
        step.prompt_logprobs = sequence.prompt_logprobs
    if not request.max_tokens:
        step.finish_reason = "length"
    path: list[int] = []
    node: int | None = -1
    while node is not None and not step.finish_reason:
        token = output.sample(node + 1, sequence.sampler)
        if request.logprobs is not None:
            step.logprobs.append(logprobs_of(output.logits[node + 1], token, request.logprobs))
        sequence.tokens.append(token)
        node = children.get((node, token))
        if node is not None and not output.can_sample(node + 1):
            node = None
        step.tokens.append(token)
        step.sources.append(UNDRAFTED if node is None else tree.sources[node])
        if node is not None:
            path.append(node)
        if token in sequence.sampler.stop_tokens:
            step.finish_reason = "stop"
        elif sequence.output_length == request.max_tokens:
            step.finish_reason = "length"
    return path
