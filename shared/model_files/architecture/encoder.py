"""What the configurations of BERT and its relatives share."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from draftmesh.shared.model_files.architecture.rope import Rope
from draftmesh.shared.settings import Positive


class EncoderConfig(msgspec.Struct, kw_only=True):
    """The configuration of an encoder: bidirectional attention, and a LayerNorm after each residual sum.

    A field's type must reject any value that the kernels do not implement.
    """

    defaults: ClassVar[dict[str, Any]] = {}
    """The family's defaults for keys that config.json may leave out."""
    is_gated: ClassVar[bool] = False
    """The MLP multiplies its activation by a second projection, as SwiGLU does."""
    has_bias: ClassVar[bool] = True
    """The projections of attention and of the MLP have biases."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Positive
    max_position_embeddings: Positive
    type_vocab_size: Positive = 2
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "silu"] = "gelu"
    """Plain gelu is the exact function. The next two are names of its approximation with tanh."""
    rope: Rope | None = None
    """With None, the model has a table of position embeddings instead."""
    position_offset: Annotated[int, msgspec.Meta(ge=0)] = 0
    """The row of that table for the first token."""
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    quantization_config: None = None
    transformers_weights: None = None

    @classmethod
    def normalize(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Turns config.json, in any of its spellings, into this class's fields."""
        return cls.defaults | fields | {"rope": None, "position_offset": 0}

    def __post_init__(self) -> None:
        if self.is_decoder:
            raise ValueError("causal attention (is_decoder) is not implemented in this family")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.max_length < 1:
            raise ValueError("pad_token_id leaves no position embeddings")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.position_offset
