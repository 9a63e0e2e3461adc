"""The operator among PyTorch's tools: a second oracle, opcheck, compile, autocast and memory."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tvai_mca
from tests.support.devices import DEVICE, each_backend, needs_gpu
from tests.support.parity import (
    assert_agree,
    assert_parity,
    image_positions,
    learned,
    make_qkv,
    make_rotary,
    randn,
    tensor,
    two_segments,
)
from tvai_mca import ops
from tvai_mca.plan import Backward, Call
from tvai_mca.reference import eager_attention
from tvai_mca.testing import assert_close
from tvai_mca.testing.parity import upstream

pytestmark = each_backend


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("scheme", ["raster", "manhattan", "concentric"])
def test_flex_attention_agrees(backend, scheme):
    positions = image_positions(5, (9, 10), 7, scheme=scheme)
    n, (position,) = positions.shape[1], positions
    q, k, v = make_qkv(n, n, heads=(4, 2))
    layout, gains = two_segments(n, positions=positions)

    def boost(s, b, h, i, j):
        return s + (i == n - 1) * (j > 0) * torch.where(j < 2 * n // 3, 0.5, 0.93) * s.abs()

    mask = create_block_mask(lambda b, h, i, j: position[j] <= position[i], 1, 1, n, n, DEVICE)
    exact = flex_attention(q.double(), k.double(), v.double(), boost, mask, enable_gqa=True)
    assert_close(tvai_mca.attention(q, k, v, layout, gains, backend=backend), exact)


@pytest.mark.parametrize(
    ("n_queries", "training", "with_lse"), [(1, False, False), (20, False, True), (20, True, True)]
)
def test_opcheck(backend, n_queries, training, with_lse):
    q, k, v = (x.requires_grad_(training) for x in make_qkv(n_queries, 20, dim=16))
    layout, gains = two_segments(20, positions=image_positions(2, (4, 4), 2))
    plan, biases = layout.plan(1, n_queries, 20, q.device), randn(1, 2, 2).requires_grad_(training)
    flat = ops._flatten(Call(q, k, v, plan, 0.25, gains, *make_rotary(20, 16), biases=biases))
    arguments = *flat, backend, training, with_lse
    reports = [torch.library.opcheck(torch.ops.tvai_mca.attention, arguments)]
    if training:
        flat = [x.detach() if isinstance(x, torch.Tensor) else x for x in flat]
        out, _, saved = torch.ops.tvai_mca.attention(*flat, backend, True, False)
        arguments = *flat, backend, *Backward(out, saved, out.clone(), to_tables=True)
        reports.append(torch.library.opcheck(torch.ops.tvai_mca.attention_backward, arguments))
    assert all(set(report.values()) == {"SUCCESS"} for report in reports)


def test_selective_checkpointing_sees_one_operator(backend):
    seen, arguments = set(), two_segments(20, positions=image_positions(2, (4, 4), 2))

    def keeps(context, operator, *args, **kwargs):
        seen.add(operator)
        return operator.namespace == "tvai_mca"

    def checkpointed(*qkv):
        contexts = functools.partial(create_selective_checkpoint_contexts, keeps)
        attend = functools.partial(tvai_mca.attention, backend=backend)
        return checkpoint(attend, *qkv, *arguments, use_reentrant=False, context_fn=contexts)

    assert_agree(
        checkpointed, lambda *qkv: eager_attention(*qkv, *arguments), make_qkv(20, 20), True
    )
    assert torch.ops.tvai_mca.attention.default in seen


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True], ids=["layout-outside", "layout-inside"])
def test_compile_as_one_graph(backend, inside):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    def compiled(q, k, v, layout, gains):
        if inside:
            layout = tvai_mca.Layout(layout.segments, positions=layout.positions)
        return tvai_mca.attention(q, k, v, layout, gains, backend=backend)

    for parts in ((2, (4, 4), 2), (1, (3, 6), 1), (3, (5, 5), 2)):
        positions = image_positions(*parts)
        arguments = two_segments(positions.shape[1], positions=positions)
        assert_agree(
            lambda *qkv, arguments=arguments: compiled(*qkv, *arguments),
            lambda *qkv, arguments=arguments: eager_attention(*qkv, *arguments),
            make_qkv(*[positions.shape[1]] * 2),
            grad=True,
        )


@pytest.mark.slow
def test_compile_with_every_option(backend):
    torch.compiler.reset()
    layout, _ = two_segments(20, boost_from=tensor([15]))
    options = {"layout": layout, "window": 9, "softcap": 3.0, "return_lse": True}

    @torch.compile(fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    def compiled(*qkv, **tables):
        return tvai_mca.attention(*qkv, **tables, **options, backend=backend)

    oracle = functools.partial(eager_attention, **options)
    assert_agree(compiled, oracle, make_qkv(20, 20, batch=2), grad=True, **learned(1, 2, 2))


@needs_gpu
@pytest.mark.parametrize("n_queries", [1, 300])
def test_cuda_graph_replays_on_new_values(backend, n_queries):
    if backend == "torch":
        pytest.skip("the torch backend reads its plan on the host")
    (q, k, v), arguments = make_qkv(n_queries, 300), two_segments(300)
    tvai_mca.attention(q, k, v, *arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tvai_mca.attention(q, k, v, *arguments)
    q.neg_()
    graph.replay()
    assert torch.equal(out, tvai_mca.attention(q, k, v, *arguments))


def test_autocast_casts_as_sdpa_does(backend):
    qkv = make_qkv(20, 20)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = tvai_mca.attention(*qkv, backend=backend)
    assert torch.equal(out, tvai_mca.attention(*(x.bfloat16() for x in qkv), backend=backend))


def test_what_inference_mode_made_serves_for_gradients(backend):
    qkv, positions = make_qkv(20, 20), image_positions(2, (4, 4), 2)
    with torch.inference_mode():
        arguments = *two_segments(20, positions=positions), make_rotary(20, 16)
        expected = tvai_mca.attention(*qkv, *arguments, backend=backend)
    q = qkv[0].requires_grad_()
    out = tvai_mca.attention(*qkv, *arguments, backend=backend)
    fresh = *two_segments(20, positions=positions), make_rotary(20, 16)
    _, dq, _, _ = assert_parity(backend, *qkv, *fresh, grad=True)
    assert torch.equal(out, expected)
    assert torch.equal(torch.autograd.grad(out, q, upstream(*qkv[:2], fresh[2]))[0], dq)


@pytest.mark.parametrize("n_queries", [1, 20])
def test_transforms_are_refused_and_the_reference_takes_them(backend, n_queries):
    q, k, v = make_qkv(n_queries, 20)

    def dual(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(v, v))).tangent

    transforms = {
        "forward-mode": dual,
        "torch.func": lambda function: torch.func.grad(lambda x: function(x).sum())(v),
        "torch.func's": lambda function: torch.func.vmap(function)(v[None]),
    }
    for message, transform in transforms.items():
        with pytest.raises(NotImplementedError, match=message):
            transform(lambda x: tvai_mca.attention(q, k, x, backend=backend))
        assert transform(lambda x: tvai_mca.attention(q, k, x, backend="reference")).any()
    with forward_ad.dual_level():  # without a tangent there is nothing to lose
        assert_parity(backend, q, k, v)


@pytest.mark.parametrize("n_queries", [1, 20])
@pytest.mark.parametrize("index", range(7))
def test_a_lazily_negated_input_keeps_its_sign(backend, n_queries, index):
    def attend(q, k, v, cos, sin, gains, biases, backend):
        layout = tvai_mca.Layout(tensor([[[2, 9]]]))
        return tvai_mca.attention(q, k, v, layout, gains, (cos, sin), None, backend, biases=biases)

    inputs = [*make_qkv(n_queries, 20), *make_rotary(20, 16), tensor([0.5]), tensor([1.5])]
    exact = attend(*(x.double() for x in inputs), "reference")
    inputs[index] = torch.complex(inputs[index], -inputs[index]).conj().imag
    assert inputs[index].is_neg()
    assert_close(attend(*inputs, backend), exact)


def test_a_gradient_of_zeros_that_has_no_memory(backend):
    qkv = [x.requires_grad_() for x in make_qkv(20, 20)]
    gradients = torch.autograd.grad(tvai_mca.attention(*qkv, backend=backend).sgn().sum(), qkv)
    assert not any(x.any() for x in gradients)


def test_a_second_derivative_is_refused(backend):
    q, k, v = (x.requires_grad_() for x in make_qkv(20, 20))
    out = tvai_mca.attention(q, k, v, backend=backend)
    (dq,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_backward"):
        (dq.sum() + k.sum()).backward()


@pytest.mark.parametrize("n_queries", [1, 20])
def test_meta_tensors_give_shapes(backend, n_queries):
    qkv = [x.to("meta").requires_grad_() for x in make_qkv(n_queries, 20)]
    layout, gains = two_segments(20, positions=image_positions(2, (4, 4), 2))
    layout = tvai_mca.Layout(layout.segments.to("meta"), positions=layout.positions.to("meta"))
    for name in (backend, "reference"):
        with torch.no_grad():
            assert tvai_mca.attention(*qkv, backend=name).is_meta
        out = tvai_mca.attention(*qkv, layout, gains.to("meta"), backend=name)
        results = out, *torch.autograd.grad(out.sum(), qkv)
        assert [(x.shape, x.is_meta) for x in results] == [(x.shape, True) for x in (qkv[0], *qkv)]


def test_no_square_array_forward_or_backward(backend):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.size = max([self.size, *sizes])
            return result

    positions = image_positions(8, (28, 28), 8)
    n = positions.shape[1]
    q, k, v = make_qkv(n, n, heads=(1, 1), dim=16, dtype=torch.float16)
    with Largest() as largest:  # beneath the operator, which would hide its own allocations
        layout, gains = two_segments(n, positions=positions, boost_from=tensor([n // 2]))
        call, lse = Call(q, k, v, layout.plan(1, n, n, q.device), 0.25, gains), q[..., 0].float()
        out = ops._module(backend).forward(call, lse)
        ops._module(backend).backward(call, Backward(out, lse, out, to_tables=True))
    assert largest.size <= 200 * n
