"""FlexAttention's mask and forward pass on the CPU, and everything on CUDA where there is one."""

import numpy as np
import pytest
import tiny
import torch

from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.model.flex import BLOCK, FlexPlan
from ramet.model.model import Model
from ramet.model.trie import TokenTrie

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def sequences(seed):
    rng = np.random.default_rng(seed)
    found = [rng.integers(tiny.VOCAB, size=300)]
    for _ in range(8):
        stem = found[rng.integers(len(found))][: rng.integers(300)]
        found.append(np.concatenate([stem, rng.integers(tiny.VOCAB, size=rng.integers(9, 190))]))
    return found


def dense(counts, order):
    listed = torch.arange(order.shape[-1]) < counts[0, 0, :, None]
    blocks = torch.zeros_like(listed).scatter(1, order[0, 0].long(), listed)
    return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


@pytest.mark.parametrize("window", [None, 50, 290])
@pytest.mark.parametrize("seed", range(4))
def test_the_blocks_and_their_mask_show_each_token_exactly_its_ancestors(seed, window):
    trie = TokenTrie.merge(sequences(seed))
    expected = np.zeros((len(trie), len(trie)), bool)
    for path in trie.paths:
        for depth, node in enumerate(path):
            expected[node, path[max(0, depth + 1 - (window or 999)) : depth + 1]] = True
    nodes = np.arange(100 * seed, len(trie))
    plan = FlexPlan(trie.holding(np.arange(len(trie))), nodes, torch.device("cpu"))
    mask, keys = plan.mask(window), plan.slots.numpy()
    partly = dense(mask.kv_num_blocks, mask.kv_indices)
    wholly = dense(mask.full_kv_num_blocks, mask.full_kv_indices)
    rows, columns = (torch.arange(size) for size in partly.shape)
    seen = wholly | (partly & mask.mask_mod(0, 0, rows[:, None], columns))
    assert seen[: len(nodes)].sum() == expected[nodes].sum() and not (partly & wholly).any()
    assert (seen[: len(nodes), : len(keys)].numpy() == expected[nodes][:, keys]).all()
    assert (partly | wholly).float().mean() < 0.7 and (window or wholly.any())


def samples():
    return [Sample(ids, [-3.0] * 8, float(n % 3 - 1)) for n, ids in enumerate(sequences(0))]


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_the_forward_pass_equals_the_models_own(family):
    model, reference = Model(tiny.module(family)), tiny.module(family)
    model.flex = model._flex_agrees()
    expected = [
        reference(torch.tensor(s.ids[None])).logits[0, -9:-1].log_softmax(-1)[range(8), s.ids[-8:]]
        for s in samples()
    ]
    found = Learner(model, micro_batch_tokens=500).logprobs(samples())
    assert model.flex and torch.allclose(found, torch.cat(expected), atol=1e-4)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_on_cuda_the_gradient_equals_the_cpus(family):
    gradients = []
    for device in ("cpu", "cuda"):
        model = Model(tiny.module(family, head_dim=16).to(device))
        Learner(model, micro_batch_tokens=500).backward(Batch(samples(), 72), Objective())
        gradients.append(torch.cat([w.grad.flatten().cpu() for w in model.module.parameters()]))
    assert model.flex and (gradients[1] - gradients[0]).norm() < 1e-3 * gradients[0].norm()
