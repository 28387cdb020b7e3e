"""One model with every kind of layer, under each of the things that people do to a model."""

import copy
import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from tests.nn.twins import accelerated, check, compiled, padding_mask, randomized, results

WIDTH = 16
OPS = {"conv1d", "recurrent", "attention", "activation", "norm", "cross_entropy"}


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv = nn.Conv1d(4, WIDTH, 3, padding=1)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.transformer = nn.Transformer(WIDTH, 1, 1, 1, 24, dropout, "gelu", batch_first=True)
        self.pool = nn.MultiheadAttention(WIDTH, 1, dropout, batch_first=True)
        self.norm, self.cell = nn.RMSNorm(WIDTH, 1e-5), nn.GRUCell(WIDTH, WIDTH)
        self.loss = nn.CrossEntropyLoss(reduction="none")  # torch's error in a single number is no yardstick

    def forward(self, x, padding, labels):
        x = self.lstm(self.conv(x).mT)[0]
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        masks = dict(src_key_padding_mask=padding, memory_key_padding_mask=padding, tgt_mask=later, tgt_is_causal=True)
        y = self.transformer(x, x, **masks)
        pooled, weights = self.pool(y[:, -1:], x, x, padding)
        state = self.cell(self.norm(pooled[:, 0].to(self.norm.weight.dtype)).to(pooled.dtype))
        return y, weights, state, self.loss((y + state[:, None]).flatten(0, 1), labels)


def tagger(device="cpu", dropout=0.0):
    return randomized(Tagger(dropout)).to(device)


def batch(device="cpu", length=4):
    labels = torch.randint(WIDTH, (2 * length,), device=device)
    return torch.randn(2, 4, length, device=device), padding_mask([length, 2], length, device), labels


def seeded(model, inputs):
    torch.manual_seed(1)
    return results(model, *inputs)


pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def test_a_model_under_autocast_matches_torch(device):
    model, inputs = tagger(device), batch(device, 12)
    weight_norm(model.conv)
    assert check(model, *inputs, context=lambda: torch.autocast(device.type, torch.float16)).keys() == OPS


def test_checkpointing_repeats_every_dropout(device):
    model, inputs = accelerated(tagger(device, 0.3)), batch(device)
    expected, forward = seeded(model, inputs), model.forward
    model.forward = functools.partial(checkpoint, forward, use_reentrant=False)
    torch.testing.assert_close(seeded(model, inputs), expected, rtol=0, atol=0)


def test_a_full_graph_compile_equals_eager(device):
    with torch._dynamo.config.patch(allow_rnn=False), torch._inductor.config.patch(fallback_random=True):
        model, inputs = accelerated(tagger(device, 0.3)), batch(device)
        torch.testing.assert_close(seeded(compiled(model, device), inputs), seeded(model, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_compiled_encoder_takes_a_mask_with_no_hint_and_a_new_length(skip_padding):
    torch.compiler.reset()
    model = accelerated(tagger().transformer.encoder)
    fast = torch.compile(model, fullgraph=True, backend="eager")
    for length in (17, 33):
        inputs = torch.randn(length, 2, WIDTH).transpose(0, 1), torch.randn(length, length), batch(length=length)[1]
        torch.testing.assert_close(*(results(each, *inputs, skip_padding=skip_padding) for each in (fast, model)))


def test_copies_are_ours_and_stand_alone():
    model, inputs, file = accelerated(tagger()), batch(), io.BytesIO()
    expected = results(model, *inputs)
    torch.save(model, file)
    clones = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    randomized(model)
    for clone in clones:
        assert list(map(type, clone.modules())) == list(map(type, model.modules()))
        torch.testing.assert_close(results(clone, *inputs), expected)


@torch.no_grad()
def test_new_weights_are_the_ones_used(device):
    model, other, inputs = accelerated(tagger(device)), tagger(device), batch(device)
    close = functools.partial(torch.testing.assert_close, expected=other(*inputs), rtol=1e-4, atol=1e-4)
    close(torch.func.functional_call(model, other.state_dict(), inputs))
    model.load_state_dict(other.state_dict(), assign=True)
    close(model(*inputs))


def averages_gradients_over_processes(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.manual_seed(0)
    stock, batches = tagger(), [batch(), batch()]
    model = nn.parallel.DistributedDataParallel(accelerated(stock))
    for _ in range(2):  # a parameter that got no gradient would raise in the second step
        model(*batches[rank])[-1].sum().backward()
    for inputs in batches:
        stock(*inputs)[-1].sum().backward()
    gradients = ([parameter.grad for parameter in each.parameters()] for each in (model, stock))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path / "store")]
    settings = dict(cwd=Path(__file__).parents[2], env=os.environ | dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"))
    processes = [subprocess.Popen([*command, str(rank)], **settings) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_meta_tensors_give_shapes():
    with torch.device("meta"):
        model, x = accelerated(nn.Transformer(WIDTH, 2, 1, 1, 8, batch_first=True).half()), torch.empty(2, 5, WIDTH)
        y = model(x.half(), x[:, :3].half(), tgt_mask=torch.zeros(3, 3))
        assert y.shape == (2, 3, WIDTH)
        loss = accelerated(nn.CrossEntropyLoss(reduction="none"))
        assert loss(y[0], torch.empty(3, dtype=torch.int64)).shape == (3,)


def captured(call):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        return graph, call()


@pytest.mark.gpu
def test_a_training_step_replays_from_a_graph_on_new_inputs(device):
    model, inputs, others = accelerated(tagger(device)), batch(device, 70), batch(device, 70)
    others[1][0, 5:] = True
    graph, replayed = captured(lambda: results(model, *inputs))
    for old, new in zip(inputs, others, strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(replayed, results(copy.deepcopy(model), *others))


@pytest.mark.gpu
def test_each_replay_draws_new_dropout(device):
    model, inputs = accelerated(tagger(device, 0.3)), batch(device, 70)
    graph, (outputs, _) = captured(lambda: results(model, *inputs))
    graph.replay()
    first = [y.clone() for y in outputs]
    graph.replay()
    assert not any(map(torch.equal, first, outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("skip_padding", [False, True])
@torch.no_grad()
def test_a_graph_of_an_encoder_zeroes_the_padding_that_eager_calls_skip(skip_padding, device):
    model = accelerated(nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, batch_first=True), 2).to(device))
    x, padding = torch.randn(2, 70, WIDTH, device=device), padding_mask([70, 9], 70, device)
    call = functools.partial(model.eval(), x, src_key_padding_mask=padding, skip_padding=skip_padding)
    graph, replayed = captured(call)
    padding.copy_(padding_mask([3, 66], 70, device))
    graph.replay()
    assert not replayed[padding].any()
    torch.testing.assert_close(replayed, call())


if __name__ == "__main__":
    averages_gradients_over_processes(int(sys.argv[2]), sys.argv[1])
