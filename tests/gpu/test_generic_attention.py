"""transformers' own models on the attention kernel, against the same models on plain torch."""

import pytest
import torch
import transformers

from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cuda.generic_attention import KernelStep, kernel_attention, kernel_group
from draftmesh.services.worker.runners.torch_attention import PagedStep, paged_attention, to_indices

transformers.AttentionInterface.register("test-kernel", kernel_attention)
transformers.AttentionInterface.register("test-torch", paged_attention)


def new_cache(dtype, device="cpu", key_dim=16, value_dim=16):
    return [
        tuple(torch.full((32, 2, dim), torch.nan, dtype=dtype, device=device) for dim in (key_dim, value_dim))
        for _ in range(2)
    ]


@torch.inference_mode()
def test_a_model_with_windows_and_a_softcap(tiny_model, device, dtype):
    folder = tiny_model("gemma2", sliding_window=3, attn_logit_softcapping=0.5, query_pre_attn_scalar=4)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    tree, after = Batch(1), Batch(1, [21, 20, 22, 21])
    tree.add([1], 0, [1, 2, 3, 4], [5, 6, 7], [-1, -1, 1], outputs=0)
    after.add([1], 6, [8], outputs=0)

    def logits(name, new_step):
        network.set_attn_implementation(name)
        cache, outs = new_cache(dtype, device), []
        for batch in (tree, after):
            tokens, positions = (to_indices(values, device)[None] for values in (batch.tokens, batch.positions))
            outs.append(network(tokens, position_ids=positions, use_cache=False, step=new_step(batch, cache)).logits[0])
        return torch.cat(outs).float()

    actual = logits("test-kernel", lambda batch, cache: KernelStep(batch, cache, kernel_group(6, cache)))
    expected = logits("test-torch", PagedStep)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("heads", "dtype", "dims"),
    [
        (6, torch.float32, (16, 16)),
        (6, torch.half, (192, 128)),
        (6, torch.half, (512, 512)),
        (130, torch.half, (16, 16)),
    ],
)
def test_what_the_kernel_lacks_is_known_beforehand(heads, dtype, dims):
    assert kernel_group(heads, new_cache(dtype, "cpu", *dims)) is None
