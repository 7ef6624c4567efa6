"""vLLM's custom proposer."""

import os
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

from draftmesh._api import Drafter, Session
from draftmesh.engines.folder import CorpusFolder
from draftmesh.engines.versions import require_tested

TESTED = "0.32.0"
_LEAST_SCORE = 0.1


class Proposer:
    """Drafts a chain of tokens for each request in vLLM's batch. vLLM passes no request ids and moves requests between
    rows, so a session is found by the hash of its tokens.
    """

    def __init__(self, vllm_config: Any) -> None:
        import vllm

        require_tested("vllm", vllm.__version__, TESTED)
        from vllm.tokenizers import cached_tokenizer_from_config

        model = vllm_config.model_config
        self._max_tokens = min(255, vllm_config.speculative_config.num_speculative_tokens)
        self._max_model_len, self._vocab_size = model.max_model_len, model.get_vocab_size()
        self._folder = CorpusFolder(cached_tokenizer_from_config(model))
        self._corpora = self._folder.current
        # History is not shared by default. vLLM does not pass on a request's cache_salt, so one user's answers would
        # speed up another's, and could be inferred from the timing.
        self._shares_history = os.environ.get("DRAFTMESH_SHARE_HISTORY") == "1"
        self._drafter = Drafter()
        self._sessions: dict[int, list[Session]] = {}

    def load_model(self, *_: object, **__: object) -> None:
        """Does nothing, because this proposer has no draft model."""

    def propose(
        self,
        sampled_token_ids: list[list[int]],
        num_tokens_no_spec: NDArray[np.int32],
        token_ids_cpu: NDArray[np.int32],
        slot_mappings: object = None,
    ) -> list[list[int]]:
        earlier, self._sessions = self._sessions, {}
        corpora = self._folder.current
        drafts: list[list[int]] = []
        for sampled, length, row in zip(sampled_token_ids, num_tokens_no_spec, token_ids_cpu, strict=False):
            if not sampled:  # The request is still in prefill.
                drafts.append([])
                continue
            before = row[: length - len(sampled)]
            if found := earlier.get(xxh3_128_intdigest(before.data)):
                session = found.pop()
                if corpora is not self._corpora:
                    session.set_corpora(corpora)
            else:
                scope = "" if self._shares_history else secrets.token_hex(8)
                session = self._drafter.open(before.clip(0).tolist(), corpora=corpora, scope=scope)
            session.extend(sampled)
            self._sessions.setdefault(xxh3_128_intdigest(row[:length].data), []).append(session)
            room = max(0, min(self._max_tokens, self._max_model_len - int(length) - 1))
            chain = session.chain(room, min_score=_LEAST_SCORE)
            drafts.append(chain if max(chain, default=0) < self._vocab_size else [])
        self._corpora = corpora
        for left in earlier.values() if self._shares_history else ():
            for session in left:
                session.close()
        return drafts
