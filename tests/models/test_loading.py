import json
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import stretto
from stretto.models import devices
from tests.checkpoints import edit_json, peer_model

IDS = torch.arange(3, 60)[None]


def assert_loads_as(folder, variant):
    torch.testing.assert_close(
        stretto.load(folder, "cpu")(IDS).logits, peer_model(variant)(IDS).logits, rtol=0, atol=1e-4
    )


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(edit(tensors), folder / "model.safetensors")


def test_load_gives_a_trainable_fp32_model_in_eval_mode(checkpoint):
    folder = checkpoint()
    with torch.inference_mode():
        model = stretto.load(folder)
    assert not model.training
    assert all(p.dtype == torch.float32 and p.requires_grad and not p.is_inference() for p in model.parameters())


def test_shards(tmp_path):
    peer_model("qwen2").save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as(tmp_path, "qwen2")


def test_gpt2_without_its_prefix_and_with_stray_masks(own_checkpoint):
    folder = own_checkpoint("gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_tensors(folder, lambda tensors: {name.removeprefix("transformer."): x for name, x in tensors.items()} | mask)
    assert_loads_as(folder, "gpt2")


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_the_older_rope_settings(type_key, own_checkpoint):
    folder = own_checkpoint("llama-linear")
    edit_json(
        folder / "config.json", rope_parameters=..., rope_theta=100, rope_scaling={type_key: "linear", "factor": 2}
    )
    assert_loads_as(folder, "llama-linear")


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_matrix_stored_as_the_head(keeps_embedding, own_checkpoint):
    def edit(tensors):
        take = tensors.get if keeps_embedding else tensors.pop
        return {"lm_head.weight": take("model.embed_tokens.weight").clone(), **tensors}

    folder = own_checkpoint("qwen3")
    edit_tensors(folder, edit)
    assert stretto.load(folder, "cpu").head.weight is None
    assert_loads_as(folder, "qwen3")


def test_a_head_of_its_own_outranks_a_config_that_says_tied(own_checkpoint):
    folder = own_checkpoint()
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_loads_as(folder, "llama")


def test_a_checkpoint_with_no_head(tmp_path):
    peer_model("llama").model.save_pretrained(tmp_path)
    out = stretto.load(tmp_path, "cpu")(IDS)
    assert out.logits is None
    torch.testing.assert_close(
        out.hidden_states[-1], peer_model("llama").model(IDS).last_hidden_state, rtol=0, atol=1e-4
    )
    with pytest.raises(ValueError, match=r"no head for generate\. It can: embed"):
        stretto.Engine(tmp_path).generate([1])


def test_files_saved_on_windows(own_checkpoint):
    folder = own_checkpoint()
    conversation = [{"role": "user", "content": "Hi"}]
    clean = stretto.Engine(folder, "cpu").chat(conversation, max_new_tokens=5)
    (folder / "chat_template.jinja").write_text(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert stretto.Engine(folder, "cpu").chat(conversation, max_new_tokens=5) == clean


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="mamba"), "Unknown architecture: model_type is 'mamba'"),
        (dict(architectures=["LlamaForQuestionAnswering"]), "Unknown architecture 'LlamaForQuestionAnswering'"),
        (dict(rope_parameters={"rope_type": "longrope"}), "rope type 'longrope'"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor to 0.5"),
        (dict(quantization_config={"quant_method": "awq"}), "quantization_config"),
        (dict(hidden_act="mish"), "hidden_act to 'mish'"),
        (dict(hidden_size=...), "lacks the setting hidden_size"),
        (dict(hidden_size="32"), "hidden_size must be a positive integer, not '32'"),
        (dict(num_key_value_heads=3), "not a multiple of its 3 key heads"),
        (dict(num_hidden_layers=3), "lacks 9 tensors, among them layers.2"),
        (dict(num_hidden_layers=1), "holds 9 tensors, among them layers.1.*does not explain"),
        (dict(intermediate_size=41), r"gate_proj.weight has shape \[40, 32\], but config.json implies \[41, 32\]"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(changes, message, own_checkpoint):
    folder = own_checkpoint()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(stretto.CheckpointError, match=message):
        stretto.load(folder)


def pickle_only(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def shard_missing(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a.safetensors"}}')


def shard_elsewhere(folder):
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickle_only, "safetensors only"),
        (shard_missing, "names the shard a.safetensors, which is not in"),
        (shard_elsewhere, "file beside it"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "not a whole safetensors file"),
        (lambda folder: edit_tensors(folder, lambda x: dict(list(x.items())[1:])), "lacks the tensor lm_head.weight"),
        (lambda folder: edit_tensors(folder, lambda x: {name: x[name].char() for name in x}), "has the type I8"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, own_checkpoint):
    folder = own_checkpoint()
    damage(folder)
    with pytest.raises(stretto.CheckpointError, match=message):
        stretto.load(folder)


def test_code_in_a_checkpoint_is_never_run(own_checkpoint):
    folder = own_checkpoint()
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model", "AutoConfig": "custom.Config"})
    assert_loads_as(folder, "llama")
    assert not (folder / "ran").exists()


def test_a_model_that_cannot_be_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(stretto.CheckpointError, match="'nobody/nothing' is not a folder, and could not be downloaded"):
        stretto.load("nobody/nothing")
    with pytest.raises(stretto.CheckpointError, match="absent is not a folder"):
        stretto.load(str(tmp_path / "absent"))


def test_a_model_that_does_not_fit(checkpoint, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"needs .* GiB, but cpu has .* free"):
        stretto.load(checkpoint(), "cpu")


@pytest.mark.parametrize(
    ("options", "message"), [(dict(device="tpu"), "device must be"), (dict(dtype="int8"), "dtype must")]
)
def test_a_bad_device_or_dtype(options, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        stretto.load(checkpoint(), **options)


MEASURE_LOAD = """
import re, sys, torch, stretto
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
model = stretto.load(sys.argv[1], sys.argv[2])
used = torch.cuda.max_memory_allocated() if sys.argv[2] == "cuda" else peak() - before
print(used / sum(p.nbytes for p in model.parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_is_the_weights_plus_15_percent(where, tmp_path):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4)).save_pretrained(tmp_path)
    ratio = float(subprocess.check_output([sys.executable, "-c", MEASURE_LOAD, tmp_path, where]))
    assert 0.9 < ratio < 1.15
