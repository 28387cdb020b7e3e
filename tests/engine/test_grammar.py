import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import edit_json

jsonschema = pytest.importorskip("jsonschema")
llguidance = pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["fox", "狐"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "test", "schema": schema}}


SAMPLED = dict(response_format=held_to(SCHEMA), temperature=1.0, seed=3, max_new_tokens=140)


def test_every_sample_fits_the_schema(make_engine):
    results = make_engine().generate("the", n=12, **SAMPLED)
    for done in results:
        jsonschema.validate(json.loads(done.text), SCHEMA)
        assert done.finish_reason == "stop"
    assert len({done.text for done in results}) == 12


def test_json_object(make_engine):
    engine = make_engine()
    eager_to_close = {engine.tokenizer.backend.token_to_id(mark): 6 for mark in '"}'}
    options = dict(response_format={"type": "json_object"}, temperature=1.0, seed=0, logit_bias=eager_to_close)
    values = [json.loads(done.text) for done in engine.generate("the", n=8, **options) if done.finish_reason == "stop"]
    assert len(values) > 4
    assert all(isinstance(value, dict) for value in values)


def test_the_kernels_and_graphs_apply_the_mask(make_engine, device):
    engine = make_engine(device=device)
    assert engine.generate("the", response_format=held_to({"const": [7]})).text == "[7]"


@pytest.mark.parametrize("limits", [{}, dict(cache_tokens=160, max_step_tokens=5)], ids=["roomy", "preempting"])
def test_batch_mates_change_nothing(limits, make_engine):
    engine, jobs = make_engine(**limits), [dict(max_new_tokens=120), SAMPLED, SAMPLED | dict(seed=4)]
    alone = [engine.generate("the quick dog", **options) for options in jobs]
    together = [engine.submit("the quick dog", **options) for options in jobs]
    assert [generation.result() for generation in together] == alone
    assert bool(engine.stats().preemptions) == bool(limits)


def test_a_plain_request_never_waits_for_a_mask(make_engine):
    engine, release = make_engine(), threading.Event()
    plain, held = engine.submit("the", max_new_tokens=30), engine.submit("the", **SAMPLED)
    threads = engine._generator._grammars._threads
    for _ in range(threads._max_workers):
        threads.submit(release.wait, 60)
    for _ in range(31):
        engine.step()
    assert (plain.done, len(held.token_ids)) == (True, 1)
    release.set()
    jsonschema.validate(json.loads(held.result().text), SCHEMA)


def test_a_number_ends_with_eos_and_the_checkpoints_bans_give_way(make_engine, own_checkpoint):
    folder = own_checkpoint()
    edit_json(folder / "generation_config.json", eos_token_id=[0, 2], min_length=50, num_beams=2, forced_bos_token_id=9)
    done = make_engine(folder).generate([5], response_format=held_to({"type": "integer"}), logit_bias={2: 50})
    assert (len(done.token_ids) <= 2, done.finish_reason, type(json.loads(done.text))) == (True, "stop", int)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(response_format="json"), "must be"),
        (dict(response_format={"type": "json_object", "schema": SCHEMA}), "must be"),
        (dict(response_format=held_to({"type": "fox"})), "cannot be enforced"),
        (dict(response_format=held_to({"type": "integer", "minimum": 2, "maximum": 1})), "cannot be enforced"),
        (dict(response_format=held_to({"uniqueItems": True, "x-guidance": {"lenient": True}})), "uniqueItems"),
        (dict(response_format=held_to(SCHEMA), num_beams=2), "combined with num_beams"),
        (dict(response_format=held_to(SCHEMA), ignore_eos=True), "combined with ignore_eos"),
    ],
)
def test_bad_formats(options, message, make_engine):
    with pytest.raises(ValueError, match=message):
        make_engine().generate("the", **options)


def test_a_schema_cannot_read_a_file(make_engine, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": 7}')
    with pytest.raises(ValueError, match="cannot be enforced"):
        make_engine().generate("the", response_format=held_to({"$ref": file.as_uri()}))


def test_without_llguidance_the_error_names_the_extra(make_engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"\[serve\]"):
        make_engine().generate("the", response_format={"type": "json_object"})


def chain(links, depth):
    """Definitions that each reach the next through `depth` arrays."""

    def link(index):
        schema = {"$ref": f"#/$defs/{index + 1}"}
        for _ in range(depth):
            schema = {"type": "array", "items": schema}
        return schema

    return {"$ref": "#/$defs/0", "$defs": {str(index): link(index) for index in range(links)} | {str(links): {}}}


@pytest.mark.parametrize(("links", "depth"), [(198, 1), (13, 50)])
def test_a_schema_that_could_overflow_the_stack_is_refused(links, depth, make_engine):
    engine = make_engine()
    with ThreadPoolExecutor(1) as thread:  # as in the server
        thread.submit(engine.generate, "the", max_new_tokens=2, response_format=held_to(chain(links, depth))).result()
    with pytest.raises(ValueError, match="may nest over 800 levels"):
        engine.generate("the", response_format=held_to(chain(links + 2, depth)))
    with pytest.raises(ValueError, match="but the limit is 131072"):
        engine.generate("the", response_format=held_to({"description": "x" * 200_000}))
