import io
import json
import sys

import pytest

import stretto
from stretto import cli
from stretto.kernels import OPS


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["stretto", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return run


def test_generate_streams_to_stdout_and_reports_to_stderr(run, checkpoint):
    flags = ["--max-new-tokens", 20, "--temperature", 1.5, "--seed", 4, "--stop", "zz", "--stop", "qq", "--ignore-eos"]
    code, out, err = run("generate", checkpoint(), "[red]the", *flags)
    expected = stretto.Engine(checkpoint()).generate("[red]the", max_new_tokens=20, temperature=1.5, seed=4)
    assert (code, out) == (0, expected.text + "\n")
    assert "20 tokens" in err
    assert "tokens/s" in err


@pytest.mark.parametrize("saved", [b"the\na na\xc3\xafve", b"\xef\xbb\xbfthe\r\na na\xc3\xafve\r\n\r\n"])
def test_a_file_of_prompts_gives_json_lines(saved, run, checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(saved)
    code, out, err = run("generate", checkpoint(), "--prompts-file", tmp_path / "prompts.txt", "--max-new-tokens", 4)
    expected = stretto.Engine(checkpoint()).generate(["the", "a naïve"], max_new_tokens=4)
    assert code == 0
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == [done.token_ids for done in expected]
    assert "100%" in err


def test_chat_keeps_the_conversation(run, checkpoint):
    code, out, _ = run("chat", checkpoint(), "--system", "a", "--max-new-tokens", 5, stdin=b"the\r\n\r\nfox\n")
    engine, messages, expected = stretto.Engine(checkpoint()), [{"role": "system", "content": "a"}], ""
    for question in ("the", "fox"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": engine.chat(messages, max_new_tokens=5).text})
        expected += messages[-1]["content"] + "\n"
    assert (code, out) == (0, expected)


def test_info_names_the_path_of_every_op(run):
    code, out, _ = run("info", "--device", "cpu")
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (code, rows["stretto"]) == (0, stretto.__version__)
    assert all(rows[op].startswith("reference") for op in OPS)


@pytest.mark.parametrize(("arguments", "message"), [([""], "is empty"), (["the", "--top-p", 2], "top_p must be")])
def test_an_error_is_one_line(arguments, message, run, checkpoint):
    code, out, _ = run("generate", checkpoint(), *arguments)
    assert code.startswith("Error: ")
    assert message in code
    assert out == ""
