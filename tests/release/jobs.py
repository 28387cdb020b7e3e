"""Calls that go through most of an engine's code, and whose results can be compared."""

PROMPTS = ["the quick brown dog ran to the lane", "a", "the quick brown fox"]
TEXTS = ["the fox", "", "a quick, brown fox", "x" * 30, "the end"]
SMALL = dict(max_batch_size=4, max_step_tokens=16, cache_tokens=64)  # so that prompts are chunked, and some must wait


def outcome(done):
    return done.text, done.token_ids, done.finish_reason


def bystander(engine):
    """Another caller's request, already under way."""
    generation = engine.submit("and then", max_new_tokens=10, ignore_eos=True, repetition_penalty=1.3)
    generation.wait(tokens=1)
    return generation


def sample(engine):
    options = dict(max_new_tokens=4, temperature=1.5, seed=1, frequency_penalty=0.5, logprobs=1, stop="zz")
    return [*map(outcome, engine.generate(PROMPTS, **options))]


def stream(engine):
    return [*engine.stream(PROMPTS[0], max_new_tokens=4, prompt_logprobs=0)]


def search(engine):
    return [*map(outcome, engine.generate(PROMPTS[2], max_new_tokens=3, num_beams=2, n=2))]


def embed(engine):
    return engine.embed(TEXTS).tolist()


def tag(engine):
    return [[(found.label, found.text) for found in tags] for tags in engine.tag(TEXTS)]


GENERATING = {"sample": ("llama", sample), "stream": ("gpt2", stream), "search": ("llama", search)}
ENCODING = {"embed": ("bert-body", embed), "tag": ("bert-tags", tag)}
