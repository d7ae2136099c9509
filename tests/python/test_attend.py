"""Every argument of attend() reaches the service, and means what the manual says."""

import math

import pytest
import torch
from support import assert_close, assert_lse_close, draw, error, fails, reference

VARIANTS = [
    {},
    {"scale": 0.3},
    {"causal": False},
    {"window": 17},
    {"chunk": 48},
    {"softcap": 2.0},
    {"alibi_slopes": [0.5, 0.25, 0.1, 0.05, 0.01, 0.0]},
    {"sinks": [5.0, -1.0, 0.0, 3.0, -math.inf, 8.0]},
    {"window": 40, "softcap": 4.0, "sinks": [2.0] * 6, "scale": 0.2},
]


@pytest.mark.parametrize("options", VARIANTS, ids=lambda options: "-".join(options))
def test_prefill_then_decode(cache, device, options):
    q, k, v = draw(151, device=device)
    chat = cache.sequence("chat")
    for begin, end in (0, 150), (150, 151):
        out, lse = chat.attend(1, q[begin:end], k[begin:end], v[begin:end], return_lse=True, **options)
        expected, expected_lse = reference(q[begin:end], k[:end], v[:end], **options)
        assert (out.dtype, out.device, lse.dtype, lse.device) == (q.dtype, q.device, torch.float32, q.device)
        assert_close(out, expected)
        assert_lse_close(lse, expected_lse)
    assert (chat.length(0), chat.length(1)) == (0, 151)


def test_per_head_values_may_be_tensors(cache, device):
    q, k, v = draw(20, device=device)
    sinks = torch.nn.Parameter(torch.arange(6, device=device, dtype=torch.bfloat16))
    assert_close(
        cache.sequence().attend(0, q, k, v, sinks=sinks), reference(q, k, v, sinks=sinks.detach())[0]
    )


def test_custom_mask(cache, device):
    q, k, v = draw(91, device=device)
    tree = (torch.rand(11, 11) < 0.5).to(device).T  # Not contiguous, and not whole bytes.
    chat = cache.sequence()
    chat.append(0, k[:80], v[:80])
    out = chat.attend(0, q[80:], k[80:], v[80:], custom_mask=tree)
    assert_close(out, reference(q[80:], k, v, custom_mask=tree)[0])


def test_ragged_batch_stores_and_reads(cache, device):
    rows = [draw(tokens, device=device) for tokens in (70, 0, 3)]
    q, k, v = (torch.cat(parts) for parts in zip(*rows, strict=True))
    chats = [cache.sequence() for _ in rows]
    out = cache.attend(0, chats, torch.tensor([70, 0, 3]), q, k, v)
    assert_close(out, torch.cat([reference(*row)[0] for row in rows]))
    cache.append(1, chats, (70, 0, 3), k, v)
    assert [chat.length(1) for chat in chats] == [70, 0, 3]

    out = cache.attend(1, [chats[0], chats[2], chats[0]], [2, 1, 1], q[:4], positions=[10, 1, 500])
    reads = [(q[:2], 0, 10), (q[2:3], 2, 1), (q[3:4], 0, 500)]
    assert_close(out, torch.cat([reference(part, *rows[row][1:], at)[0] for part, row, at in reads]))


def test_empty_rows_and_empty_batches(cache, device):
    q, k, v = draw(3, device=device)
    out, lse = cache.sequence().attend(0, q, position=0, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
    assert cache.sequence().attend(0, q, position=0, return_lse=True, lse_empty=math.inf)[1].isposinf().all()
    assert cache.attend(0, [], [], q[:0], k[:0], v[:0]).shape == (0, 6, 64)


def test_lse_conventions(cache, device):
    q, k, v = draw(6, device=device)  # Square, so that swapped axes would fit.
    chat = cache.sequence()
    chat.append(0, k, v)
    expected = reference(q, k, v)[1]

    def lse(**options):
        return chat.attend(0, q, position=0, return_lse=True, **options)[1]

    assert_lse_close(lse(lse_base=2), expected / math.log(2))
    assert_lse_close(lse(lse_base="e", lse_layout="heads_tokens"), expected.T)
    assert_lse_close(lse(lse_layout="heads_tokens", lse_batch=2), expected.reshape(2, 3, 6).mT)


def test_phase_chooses_the_shards(client, cache):
    _, k, v = draw(40)
    roles = {shard.name: "decode" if shard.decode else "prefill" for shard in client.list_shards()}
    for phase in "prefill", "decode":
        chat = cache.sequence()
        chat.append(0, k, v, phase=phase)
        assert {roles[span.shard] for span in chat.describe().spans} == {phase}


@pytest.mark.parametrize(
    ("kv_format", "row_bytes", "loss"), [("fp8", 68, 0.04), ("q8_0", 68, 0.01), ("q4_0", 36, 0.12)]
)
def test_compressed_caches(new_cache, device, kv_format, row_bytes, loss):
    cache = new_cache(kv_format=kv_format)
    q, k, v = draw(100, device=device)
    chat, copy = cache.sequence(), cache.sequence()
    out = chat.attend(0, q, k, v)
    stored_k, stored_v = chat.read(0, like=q)
    assert 0 < error(stored_k, k) < loss
    assert_close(out, reference(q, stored_k, stored_v)[0], roundings=5)  # read() rounds what is stored.

    raw = chat.read(0, like=q, as_stored=True)
    assert (raw[0].dtype, raw[0].shape, raw[0].device) == (torch.uint8, (100, 2, row_bytes), q.device)
    copy.append(0, *raw)
    assert torch.equal(copy.read(0, like=q)[1], stored_v)
    with fails("INVALID_ARGUMENT", rf"k is uint8 \[100, 2, 32\]; it must be uint8 \[100, 2, {row_bytes}\]"):
        copy.append(0, raw[0][..., :32], raw[1])


def test_float8_inputs_with_scales(new_cache, device):
    q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in draw(50, device=device))
    out = (
        new_cache(kv_format="fp8").sequence().attend(0, q, k, v, q_scale=0.5, k_scale=[0.25, 2.0], v_scale=3)
    )
    expected = reference(q.float() * 0.5, k.float().cpu() * torch.tensor([[0.25], [2.0]]), v.float() * 3)[0]
    assert out.dtype == torch.bfloat16
    assert_close(out, expected)


def test_latent_cache(new_cache, device):
    cache = new_cache(kv_heads=1, head_dim=576, value_dim=512, latent=True)
    q, k, _ = draw(70, heads=16, kv_heads=1, dim=576, device=device)
    chat = cache.sequence()
    assert_close(chat.attend(0, q, k, scale=0.05), reference(q, k, k[..., :512], scale=0.05)[0])
    keys, values = chat.read(0, 60, 5, like=q)
    assert torch.equal(keys, k[60:65])
    assert values is None


def test_a_call_of_many_pieces(new_cache, device):
    q, k, v = draw(700, heads=32, kv_heads=8, dim=128, device=device)
    out = new_cache(kv_heads=8, head_dim=128).sequence().attend(0, q, k, v)
    assert_close(out[-40:], reference(q[-40:], k, v)[0])
    assert_close(out[:40], reference(q[:40], k[:40], v[:40])[0])
