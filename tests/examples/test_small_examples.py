import importlib
import math

import pytest
import torch

from examples import adding, chorales, conv_polarity, ctc, forecast, measures, quasars, reber, tagger
from stretto.models import small

RUNS = [
    *(
        [name]
        for name in ["lstm_shakespeare", "conv_polarity", "forecast", "digits", "tagger", "reber", "ctc", "quasars"]
    ),
    *([name, "--encoder", encoder] for name in ["chorales", "adding"] for encoder in ["tcn", "lstm", "gru"]),
]


@pytest.mark.parametrize("run", RUNS, ids=" ".join)
def test_quick_mode_trains_and_saves(run, tmp_path):
    name, *arguments = run
    arguments += ["--quick", "--validations", "1", "--no-autocast", "--output", str(tmp_path)]
    results = importlib.import_module(f"examples.{name}").main(arguments)
    assert results
    assert all(map(math.isfinite, results.values()))
    saved, trained = small.load(tmp_path / "model", "cpu"), torch.load(tmp_path / "checkpoint.pt")["best"]
    torch.testing.assert_close(saved.state_dict(), trained, rtol=0, atol=0)
    assert (tmp_path / "codes.png").exists() == (name == "quasars")


def test_the_forecaster_learns_to_beat_the_last_value(tmp_path):
    ours, last_value, _ = forecast.main(["--steps", "60", "--validations", "1", "--output", str(tmp_path)]).values()
    assert 0.95 < ours < 0.92 * last_value  # below the noise, it would have seen the future


def test_the_chorales_nll_is_summed_over_keys_and_averaged_over_steps():
    model = small.Model(chorales.config("tcn")).eval()
    rolls = [(torch.rand(length, chorales.KEYS) < 0.1).float() for length in [2, 9] * 33]  # two batches
    sums = [
        -torch.distributions.Bernoulli(logits=model(roll[None, :-1]).logits[0]).log_prob(roll[1:]).sum(1)
        for roll in rolls
    ]
    nll = chorales.chord_nll(model, [{"inputs": roll, "labels": roll} for roll in rolls])
    assert nll == pytest.approx(torch.cat(sums).mean().item(), rel=1e-5)


def test_empty_data_is_an_error_and_no_hang(tmp_path):
    for name in ("neg", "pos"):
        (tmp_path / f"rt-polarity.{name}").touch()
    with pytest.raises(SystemExit, match="no examples"):
        conv_polarity.main(["--data", str(tmp_path), "--output", str(tmp_path)])


def test_the_error_rate_skips_padding():
    def model(inputs, **_):
        return small.Output(torch.eye(3)[inputs], None)

    examples = [{"inputs": [1, 2, 0], "labels": [1, 1, 0]}, {"inputs": [2], "labels": [2]}]
    assert measures.error_rate(model, measures.padded_batches(examples)) == 0.25


def test_the_adding_problem_marks_two_numbers():
    batch = adding.make_batch(50, 9)
    numbers, marks = batch["inputs"].unbind(2)
    torch.testing.assert_close(numbers[marks == 1].view(50, 2).sum(1), batch["labels"])


def test_the_reber_graph_and_its_judge_agree():
    strings = {reber.make_string() for _ in range(500)}
    assert {"BTBTXSETE", "BPBPVVEPE", "BTBPVPSETE"} <= strings
    assert all(map(reber.GRAMMAR.fullmatch, strings))
    assert not any(map(reber.GRAMMAR.match, ["BTBTXSEPE", "BTBTSSETE", "BPBPVPVEPE", "BTBTXSET"]))


def test_edit_distance():
    pairs = [("kitten", "sitting"), ("", "abc"), ("abc", ""), ("abc", "abc"), ("ab", "ba")]
    assert [ctc.edit_distance(*pair) for pair in pairs] == [3, 3, 3, 0, 2]


def test_conllu_keeps_only_words(tmp_path):
    lines = [
        "# text = don't",
        "1-2\tdon't\t_\t_",
        "1\tdo\t_\tAUX",
        "2\tn't\t_\tPART",
        "2.1\tgo\t_\tVERB",
        "",
        "1\t#\t_\tSYM",
    ]
    (tmp_path / "a").write_text("\n".join(lines) + "\n\n")
    tag = tagger.TAGS.index
    assert tagger.read_conllu(tmp_path / "a") == [[("do", tag("AUX")), ("n't", tag("PART"))], [("#", tag("SYM"))]]


def test_neighbours_score_separation():
    codes, is_quasar = torch.randn(600, 2), torch.arange(600) < 100
    assert quasars.neighbour_accuracy(codes, is_quasar) == pytest.approx(0.5, abs=0.03)
    assert quasars.neighbour_accuracy(codes + 20 * is_quasar[:, None], is_quasar) == 1
