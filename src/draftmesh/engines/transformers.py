"""A decoding loop for transformers' `generate`, which verifies drafts."""

import time
import weakref
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import accumulate
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerationMixin

from draftmesh._api import Corpus, Drafter
from draftmesh.errors import DraftmeshError

_SIZES = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31)
_TIMING_RATE = 0.2
# The field's name differs between releases of transformers.
_CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
_USUAL_INPUTS = {"attention_mask", "position_ids", "cache_position", _CACHE, "use_cache", "logits_to_keep"}
_TOKENIZERS = {"tokenizer", "assistant_tokenizer"}  # `generate` has used them by the time that it calls the loop.
# Assisted generation is another way to draft, which this loop replaces.
_MODES = {"greedy_search", "sample", "assisted_generation"}


class Speculate:
    """Pass an instance as `custom_generate`. Reuse it between calls, since it learns from outputs and timings."""

    def __init__(self, corpora: Iterable[Corpus] = (), *, draft_tokens: int | None = None) -> None:
        """`draft_tokens` fixes the size of a draft, which is otherwise chosen for the most tokens per second."""
        self.steps = 0
        self._corpora, self._draft_tokens = list(corpora), draft_tokens
        self._drafter = Drafter()
        self._targets: weakref.WeakKeyDictionary[Any, _ModelProfile] = weakref.WeakKeyDictionary()

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        prediction: Iterable[int] = (),
        scope: str = "",
        stream_to: Any = None,
        streamer: Any = None,
        synced_gpus: bool = False,
        **model_kwargs: Any,
    ) -> torch.Tensor | GenerateDecoderOnlyOutput:
        config = generation_config
        _refuse_unsupported(model, input_ids, config, model_kwargs, synced_gpus=synced_gpus)
        cache, most_children = self._cache_for(model, model_kwargs.get(_CACHE))
        target = self._targets.setdefault(model, _ModelProfile())
        vocab_size = model.get_input_embeddings().num_embeddings
        prompt = input_ids[0].tolist()
        scores: list[torch.Tensor] = []
        raw_logits: list[torch.Tensor] = []
        streamers = [each for each in (streamer, stream_to) if each is not None]
        if stream_to is not None:  # `generate` has already given the prompt to `streamer`.
            stream_to.put(input_ids.cpu())
        with self._drafter.open(prompt, corpora=self._corpora, prediction=prediction, scope=scope) as session:
            draft, is_done = session.propose(0), False
            logits = _prefill(model, cache, input_ids, config, model_kwargs)
            while True:
                children = {edge: node for node, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
                path, emitted = [-1], []
                while True:
                    row = logits[path[-1] + 1, None].to(input_ids.device)
                    own = logits_processor(input_ids, row.clone())
                    token = torch.multinomial(own.softmax(-1), 1) if config.do_sample else own.argmax(-1, keepdim=True)
                    scores += [own] if config.output_scores else []
                    raw_logits += [row.clone()] if config.output_logits else []
                    input_ids = torch.cat([input_ids, token], -1)
                    emitted.append(int(token))
                    for each in streamers:
                        each.put(token[0].cpu())
                    is_done = bool(stopping_criteria(input_ids, tuple(scores) or None))
                    if is_done or (node := children.get((path[-1], emitted[-1]))) is None:
                        break
                    path.append(node)
                self.steps += 1
                _keep_accepted(cache, len(draft.tokens), path[1:])
                session.recycle(draft, logits.cpu().numpy().data)
                session.extend(emitted)
                if is_done:
                    break
                room = config.max_length - input_ids.shape[1] - 1 if most_children else 0
                most = min(_SIZES[-1] if self._draft_tokens is None else self._draft_tokens, max(0, room))
                draft = session.propose(most, max_children=most_children or None)
                draft = draft.best(next((n for n, each in enumerate(draft.tokens) if each >= vocab_size), most))
                if self._draft_tokens is None:
                    draft = draft.best(target.best_size(draft.scores))
                started = time.perf_counter()
                logits = _forward(model, cache, emitted[-1], draft.tokens, draft.parents)
                if logits.is_cuda:
                    torch.cuda.synchronize(logits.device)
                target.observe(len(draft.tokens), time.perf_counter() - started)
        for each in streamers:
            each.end()
        if not config.return_dict_in_generate:
            return input_ids
        outputs: Any = {"scores": tuple(scores) or None, "logits": tuple(raw_logits) or None, "sequences": input_ids}
        return GenerateDecoderOnlyOutput(**outputs | {_CACHE: cache if config.use_cache else None})

    def _cache_for(self, model: Any, given: Any) -> tuple[Any, int]:
        """Returns the KV cache to use, and the most children that a draft node may have.

        The number is 0 if the cache cannot roll back rejected tokens, which turns drafting off, and 1 if the model can
        verify only chains.
        """
        usual = DynamicCache(config=model.config)
        cache = usual if given is None else given
        if getattr(cache, "offloading", False):  # Its layers move between devices, which would race with a rollback.
            return cache, 0
        if _layer_kinds(cache) <= {DynamicLayer, DynamicSlidingWindowLayer} and not cache.get_seq_length():
            # Plain layers keep every token, so they can roll back, and the model's mask still applies the sliding
            # window. The layers are replaced in place because the caller may keep a reference to this cache.
            cache.layers = [DynamicLayer() for _ in cache.layers]  # type: ignore[no-untyped-call]
        if not _layer_kinds(cache) <= {DynamicLayer}:
            return cache, 0
        if DynamicSlidingWindowLayer in _layer_kinds(usual):  # A tree's mask would replace the sliding-window mask.
            return cache, 1
        target = self._targets.setdefault(model, _ModelProfile())
        if target.takes_trees is None:
            target.takes_trees = _takes_trees(model)
        return cache, _SIZES[-1] if target.takes_trees else 1


def _passing_usual_arguments(extract: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """`generate` drops `tokenizer`, `streamer`, `assistant_model` and `synced_gpus` if `custom_generate` is a callable.

    It does so before it builds the criteria for `stop_strings`, so the loop itself could not make up for it. This
    wrapper keeps those arguments for a `Speculate`, and changes no other call.
    """

    @wraps(extract)
    def extract_all(model: Any, custom_generate: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        usual = extract(model, None, *args, **kwargs) if isinstance(custom_generate, Speculate) else {}
        return usual | extract(model, custom_generate, *args, **kwargs)

    return extract_all


GenerationMixin._extract_generation_mode_kwargs = _passing_usual_arguments(  # type: ignore[method-assign]
    GenerationMixin._extract_generation_mode_kwargs
)


class _ModelProfile:
    """What has been measured of one model: whether it can verify trees, and the time of a step at each draft size."""

    def __init__(self) -> None:
        self.takes_trees: bool | None = None
        self._seconds: dict[int, float] = {}
        self._timings = dict.fromkeys(_SIZES, 0)

    def best_size(self, scores: list[float]) -> int:
        """Returns the draft size with the most expected tokens per second.

        Each size is first tried twice, because a first run is slow.
        """
        tokens = list(accumulate(scores, initial=1.0))
        sizes = [size for size in _SIZES if size <= len(scores)]
        untried = (size for size in sizes if self._timings[size] < 2)
        return next(untried, None) or max(sizes, key=lambda size: tokens[size] / self._seconds.get(size, 1e-9))

    def observe(self, size: int, seconds: float) -> None:
        if size not in self._timings:
            return
        self._timings[size] += 1
        if self._timings[size] <= 2:
            self._seconds[size] = min(seconds, self._seconds.get(size, seconds))
            return
        # Half of the timing error is put down to the machine's load or the context's length, and so is applied to every
        # size.
        error = (min(2.0, seconds / self._seconds[size])) ** (_TIMING_RATE / 2)
        self._seconds = {each: cost * error ** (1 + (each == size)) for each, cost in self._seconds.items()}


def _refuse_unsupported(
    model: Any, input_ids: torch.Tensor, config: Any, inputs: dict[str, Any], *, synced_gpus: bool
) -> None:
    mask, positions, mode = inputs.get("attention_mask"), inputs.get("position_ids"), config.get_generation_mode().value
    others = [name for name in inputs.keys() - _USUAL_INPUTS - _TOKENIZERS if inputs[name] is not None]
    for is_present, what in (
        (mode not in _MODES, mode.replace("_", " ")),
        (synced_gpus, "synced_gpus"),
        (input_ids.shape[0] != 1, "more than one sequence at a time"),
        (model.config.is_encoder_decoder, "an encoder-decoder model"),
        (mask is not None and not mask.all(), "a padded prompt"),
        (
            positions is not None and not _are_default_positions(positions, _length(input_ids, config, inputs)),
            "custom position_ids",
        ),
        (config.output_attentions or config.output_hidden_states, "output_attentions or output_hidden_states"),
        (others, f"the input {min(others, default='')}"),
    ):
        if is_present:
            raise DraftmeshError(f"Speculate does not support {what}; leave custom_generate out.")


def _length(input_ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> int:
    """The length of the whole context. It exceeds that of `input_ids` if they leave out the cached tokens."""
    mask = inputs.get("attention_mask")  # `generate` replaces a mask of ones with its length.
    length: int = getattr(config, "_mask_length", input_ids.shape[1]) if mask is None else mask.shape[1]
    return length


def _are_default_positions(positions: torch.Tensor, length: int) -> bool:
    """Whether `positions` count up to the end of the context, as the model's default position ids do."""
    return bool((positions == torch.arange(length - positions.shape[-1], length, device=positions.device)).all())


def _layer_kinds(cache: Any) -> set[type]:
    return set(map(type, getattr(cache, "layers", [None])))


def _prefill(model: Any, cache: Any, input_ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Prefills the tokens that the cache lacks, and returns the last one's logits [1, vocabulary]."""
    count = _length(input_ids, config, inputs) - int(cache.get_seq_length())
    if not 0 < count <= input_ids.shape[1]:
        raise DraftmeshError("The cache must hold the start of the prompt, and not its last token.")
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in inputs else {}
    for chunk in torch.split(input_ids[:, -count:], config.prefill_chunk_size or count, -1):
        logits: torch.Tensor = model(chunk, use_cache=True, **{_CACHE: cache}, **last_only).logits
    return logits[0, -1:].float()


def _forward(model: Any, cache: Any, root: int, tokens: list[int], parents: list[int]) -> torch.Tensor:
    """Runs the model on the root token and the draft's nodes, and returns their logits [1 + nodes, vocabulary]."""
    inputs = {}
    if parents != list(range(-1, len(parents) - 1)):
        cached, sees = cache.get_seq_length(), torch.eye(len(tokens) + 1, dtype=torch.bool)
        for row, parent in enumerate(parents, 1):
            sees[row] |= sees[parent + 1]
        mask = torch.zeros(1, 1, len(sees), cached + len(sees), dtype=model.dtype)
        mask[..., cached:].masked_fill_(~sees, torch.finfo(model.dtype).min)
        inputs = {
            "attention_mask": mask.to(model.device),
            "position_ids": (cached - 1 + sees.sum(1))[None].to(model.device),
        }
    ids = torch.tensor([[root, *tokens]], device=model.device)
    logits: torch.Tensor = model(ids, use_cache=True, **{_CACHE: cache}, **inputs).logits[0].float()
    return logits


def _keep_accepted(cache: Any, nodes: int, path: list[int]) -> None:
    """Drops the draft's rejected nodes from the cache: of its last `nodes` entries, only those on `path` stay."""
    if path != list(range(len(path))):
        for layer in cache.layers:
            first = layer.keys.shape[-2] - nodes
            for states in (layer.keys, layer.values):
                states[..., first : first + len(path), :] = states[..., [first + node for node in path], :]
    if nodes > len(path):
        cache.crop(len(path) - nodes)


def _takes_trees(model: Any) -> bool:
    """Tests whether a node gets the same logits in a tree as it does alone.

    Some attention implementations ignore or refuse a tree's mask.
    """
    # GPT-Neo's local attention goes by row and not by position, which the short test below would miss.
    if hasattr(model.config, "window_size"):
        return False

    def last(tokens: list[int], parents: list[int]) -> torch.Tensor:
        return _forward(model, DynamicCache(), 10, tokens, parents)[-1]

    try:
        in_tree = last([11, 12, 13, 14], [-1, 0, 1, -1])
    except Exception:
        return False
    alone, in_chain = last([14], [-1]), last([11, 12, 13, 14], [-1, 0, 1, 2])
    rounding = 16 * torch.finfo(model.dtype).eps * alone.abs().max() + 1e-3
    return bool((in_tree - alone).abs().max() < min(rounding, (in_chain - alone).abs().max() / 4))
