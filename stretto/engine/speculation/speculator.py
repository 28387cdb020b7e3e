"""The device's side of a speculative step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto.engine import inputs
from stretto.engine.inputs import Fields, Shape
from stretto.engine.limits import Limits
from stretto.engine.sampler import Sampler
from stretto.engine.scheduler import Chunk
from stretto.engine.transfer import upload
from stretto.kernels.sampling import sample
from stretto.kernels.speculation import Transcripts, accept, begin, lay_out
from stretto.models.cache import allocate_cache
from stretto.models.stack import Cache
from stretto.models.transformer import Transformer


class Speculator:
    def __init__(self, draft: Transformer | None, sampler: Sampler, limits: Limits) -> None:
        """A draft's cache has the model's page numbers, so it needs no allocator of its own."""
        self._draft, self._sampler, self._limits = draft, sampler, limits
        seats = sampler.state.last_tokens
        self._device = seats.device
        self._transcripts = Transcripts(seats.new_zeros(len(seats), limits.context), torch.zeros_like(seats))
        self.cache: Cache = ()
        if draft is not None:
            self.cache = allocate_cache(draft.spec.body, limits.pages, limits.page_size, self._device, draft.dtype)

    def catch_up(self, chunks: Sequence[Chunk]) -> None:
        """Tell the device, and the draft, of the tokens that came in ordinary steps, which spend nothing on either."""
        behind = [chunk for chunk in chunks if chunk.progress.transcribed < chunk.end]
        places: list[int] = []
        tokens, unread = [], []
        for chunk in behind:
            # The last token may still be in flight, and the draft's first pass reads the one before it too.
            done, first = chunk.progress.transcribed, chunk.progress.seats[0] * self._limits.context
            places += range(first + done, first + chunk.end - 1)
            tokens += chunk.request.tokens[done : chunk.end - 1]
            unread.append(chunk._replace(start=max(done - 2, 0), end=chunk.end - 2, samples=False))
        if behind:
            words = upload([*places, *tokens, *(x.progress.seats[0] for x in behind)], torch.int64, self._device)
            at, values, seats = words.split([len(places), len(tokens), len(behind)])
            self._transcripts.tokens.view(-1).index_copy_(0, at, values.int())
            self._transcripts.lengths.index_fill_(0, seats, 0)
        if self._draft is not None:
            self._prefill_in_steps(unread)
        for chunk in chunks:
            chunk.progress.transcribed = chunk.end + 1

    def forward(self, model: Transformer, cache: Cache, fields: Fields[Tensor], shape: Shape, overlap: bool) -> Tensor:
        """Guess, check and accept. Gives `shape.run` results a sequence."""
        state, transcripts, settings = self._sampler.state, self._transcripts, fields.settings

        def draw(model: Transformer, cache: Cache, first: int, run: int, sampled: int) -> tuple[Tensor, Tensor]:
            rows = lay_out(settings, transcripts, first, run, sampled)
            placed = fields._replace(positions=rows.positions, key_lengths=rows.lengths)
            batch = inputs.batch_of(placed, shape._replace(run=run), overlap=overlap)
            x = model.body(rows.tokens, model.token_table, batch, cache)
            logits = model.logits(x if sampled == run else x[run - 1 :: run], overlap)
            return sample(logits, rows.settings, state, tentative=transcripts.tokens, overlap=overlap), rows.tokens

        begin(settings, state.last_tokens, transcripts, guesses=shape.run - 1 if self._draft is None else 0)
        if self._draft is not None:
            # The draft draws with the model's own noise, so the closer their distributions, the more often they agree.
            # Its first pass starts a token early: it has not read its last guess, if that was right.
            draw(self._draft, self.cache, first=-1, run=2, sampled=1)
            for guess in range(1, shape.run - 1):
                draw(self._draft, self.cache, first=guess, run=1, sampled=1)
        results, tokens = draw(model, cache, first=0, run=shape.run, sampled=shape.run)
        accept(results, tokens, settings, state, transcripts)
        return results

    @torch.inference_mode()
    def prefill_draft(self, chunks: Sequence[Chunk], shape: Shape) -> None:
        if (draft := self._draft) is not None:
            words = upload(inputs.pack(chunks, shape, self._sampler, self._limits), torch.int32, self._device)
            fields = inputs.view(words, shape)
            with torch.autocast(self._device.type, enabled=False):
                draft.body(fields.known_tokens, draft.token_table, inputs.batch_of(fields, shape), self.cache)

    def _prefill_in_steps(self, chunks: list[Chunk]) -> None:
        while chunks := [chunk for chunk in chunks if chunk.start < chunk.end]:
            step, budget = [], self._limits.step_tokens
            for index, chunk in enumerate(chunks):
                if (end := min(chunk.end, chunk.start + budget)) > chunk.start:
                    step.append(chunk._replace(end=end))
                    chunks[index], budget = chunk._replace(start=end), budget - (end - chunk.start)
            step = inputs.decoding_first(step)
            self.prefill_draft(step, inputs.exact_shape(step))
