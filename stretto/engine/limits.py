from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The sizes that an engine was built for."""

    context: int  # tokens in one sequence, prompt included
    batch_size: int  # sequences that run at once
    step_tokens: int  # tokens in one step; a longer prompt is prefilled in chunks
    pages: int
    page_size: int

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
