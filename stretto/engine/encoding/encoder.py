"""The encoding tasks. Each makes items of its inputs, reduces their states on the device, and names the results."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretto.engine.encoding.images import ImageReader
from stretto.engine.encoding.pooling import Pooling, read_pooling
from stretto.engine.encoding.results import Prediction, Ranked, Tag, tags_of
from stretto.engine.encoding.runner import EncodingRunner, Item, Reducer, Rows
from stretto.engine.encoding.texts import TextReader
from stretto.engine.options import check_number
from stretto.engine.prompts import require_tokenizer
from stretto.engine.text import Tokenizer
from stretto.engine.transfer import upload
from stretto.errors import GenerationError, InputError
from stretto.models.transformer import Transformer

MASK = "[MASK]"  # stands for the mask token of any model
Array = NDArray[np.float32]


class Encoder:
    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer | None,
        batch_tokens: int,
        max_context: int | None,
        use_graphs: bool,
    ) -> None:
        self.runner = EncodingRunner(model, batch_tokens, use_graphs)
        self._model, self._tokenizer, spec = model, tokenizer, model.reader.spec
        self._labels = model.spec.head.labels if model.spec.head else ()
        self._images = ImageReader(model.files, spec.patches, spec.context) if spec.patches else None
        # sentence-transformers keeps its limit in its own config or, lately, in the tokenizer's.
        own, tokenizing = model.files.json("sentence_bert_config.json"), model.files.json("tokenizer_config.json")
        trained = own and (own.get("max_seq_length") or tokenizing.get("model_max_length"))
        limit = min(spec.context, trained or spec.context) if max_context is None else max_context
        self._lowercase = bool(own.get("do_lower_case"))
        keeps_end = tokenizing.get("truncation_side") == "left"
        self._texts = TextReader(tokenizer, model.spec.vocabulary, spec.token_types, int(limit), keeps_end)

    def embed(
        self,
        inputs: Sequence[Any],
        truncate: bool,
        per_token: bool,
        layers: Sequence[int] | None,
        token_counts: list[int] | None,
    ) -> Any:
        """One array with a row for each input or, `per_token`, a list with an array for each."""
        stack, pooling = self._model.reader, self._pooling
        if layers is not None:
            count = len(stack.spec.layers) + 1
            if not isinstance(layers, Sequence) or not layers:
                raise ValueError(f"layers must be a list of at least one layer, not {layers!r}")
            layers = [check_number("A layer", layer, int, -count, count - 1) % count for layer in layers]
        if self._images is None and (pooling.prefix or self._lowercase):
            inputs = [pooling.prefix + x if isinstance(x, str) else x for x in inputs]
            inputs = [x.lower() if isinstance(x, str) and self._lowercase else x for x in inputs]

        def reduce(rows: Rows) -> Tensor:
            states = stack.output(rows.states) if layers is None else rows.states
            return states if per_token else pooling(states, rows.batch)

        def items() -> Iterator[Item]:
            for item in self._items(inputs, truncate):
                if token_counts is not None:
                    token_counts.append(item.length)
                yield item

        if per_token:
            return list(self._each(items(), reduce, lambda item: item.length, layers))
        width = stack.spec.width * len(layers or [0]) * len(pooling.modes)
        embeddings = np.empty((len(inputs), min(width, pooling.columns or width)), np.float32)
        for index, embedding in enumerate(self._each(items(), reduce, lambda item: 1, layers)):
            embeddings[index] = embedding
        return embeddings

    def classify(self, inputs: Sequence[Any], truncate: bool, top_k: int | None) -> list[list[Prediction]]:
        count = len(self._labels) if top_k is None else check_number("top_k", top_k, int, 1)
        problem = self._model.config.get("problem_type")
        results = []
        for logits in self._class_logits(inputs, truncate):
            exclusive = len(logits) > 1 and problem != "multi_label_classification"
            scores = logits if problem == "regression" else logits.softmax(0) if exclusive else logits.sigmoid()
            order, values = logits.argsort(descending=True, stable=True)[:count].tolist(), scores.tolist()
            results.append([Prediction(self._labels[index], values[index], index) for index in order])
        return results

    def rerank(self, query: str, documents: Sequence[str], truncate: bool) -> list[Ranked]:
        documents = documents if isinstance(documents, str) else list(documents)
        if not isinstance(query, str) or isinstance(documents, str) or not all(isinstance(x, str) for x in documents):
            raise TypeError("rerank takes a string and a list of strings")
        # As in sentence-transformers, one output passes through a sigmoid unless the checkpoint says otherwise.
        config = self._model.config
        named = (
            self._model.files.json("config_sentence_transformers.json").get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        ranked = []
        for index, logits in enumerate(self._class_logits([(query, document) for document in documents], truncate)):
            scores = (
                logits.softmax(0)
                if len(logits) > 1
                else logits
                if str(named).endswith(".Identity")
                else logits.sigmoid()
            )
            ranked.append(Ranked(index, float(scores[-1]), documents[index]))
        return sorted(ranked, key=lambda result: -result.score)

    def fill_mask(self, texts: Sequence[Any], top_k: int) -> list[list[list[Prediction]]]:
        """For each text and each of its masks, the likeliest tokens."""
        tokenizer = require_tokenizer(self._tokenizer, "fill_mask")
        top_k = min(check_number("top_k", top_k, int, 1), self._model.spec.vocabulary)
        masks = [
            (token, name) for token, name in tokenizer.control_tokens.items() if name.lower() in ("[mask]", "<mask>")
        ]
        if not masks:
            raise ValueError("This model's tokenizer has no mask token")
        mask, name = masks[0]
        items = list(self._texts.items([x.replace(MASK, name) if isinstance(x, str) else x for x in texts], False))
        for index, item in enumerate(items):
            if mask not in item.tokens:
                raise InputError(index, f"has no {MASK}")

        def reduce(rows: Rows) -> Tensor:
            tokens = itertools.chain.from_iterable(item.tokens for item in rows.items)
            masked = upload([row for row, token in enumerate(tokens) if token == mask], torch.int32, rows.states.device)
            scores, best = self._model.logits(rows.states.index_select(0, masked)).softmax(1).topk(top_k)
            return torch.stack([scores, best.float()], 2)  # ids are below 2**24, so fp32 holds them

        return [
            [
                [Prediction(tokenizer.backend.decode([int(at)], False), score, int(at)) for score, at in best]
                for best in found.tolist()
            ]
            for found in self._each(items, reduce, lambda item: item.tokens.count(mask))
        ]

    def tag(self, texts: Sequence[Any]) -> list[list[Tag]]:
        def reduce(rows: Rows) -> Tensor:
            scores, best = self._model.logits(rows.states).softmax(1).max(1)
            return torch.stack([scores, best.float()], 1)

        encodings = self._texts.encodings(texts)
        items = [self._texts.item(index, encoding, False) for index, encoding in enumerate(encodings)]
        return [
            tags_of(text, encoding, [self._labels[int(index)] for index in found[:, 1]], found[:, 0].tolist())
            for text, encoding, found in zip(
                texts, encodings, self._each(items, reduce, lambda item: item.length), strict=True
            )
        ]

    @functools.cached_property
    def _pooling(self) -> Pooling:
        return read_pooling(self._model.files)

    def _items(self, inputs: Sequence[Any], truncate: bool) -> Iterable[Item]:
        return (
            itertools.starmap(self._images.item, enumerate(inputs))
            if self._images
            else self._texts.items(inputs, truncate)
        )

    def _class_logits(self, inputs: Sequence[Any], truncate: bool) -> Iterator[Tensor]:
        def reduce(rows: Rows) -> Tensor:
            assert self._model.head is not None
            return self._model.logits(self._model.head.summary_rows(rows.states, rows.batch.queries))

        return (
            torch.from_numpy(logits[0]) for logits in self._each(self._items(inputs, truncate), reduce, lambda item: 1)
        )

    def _each(
        self,
        items: Iterable[Item],
        reduce: Reducer,
        rows_of: Callable[[Item], int],
        layers: Sequence[int] | None = None,
    ) -> Iterator[Array]:
        """Each item's own rows of its batch's result."""
        index = 0
        for batch, result in self.runner.run(items, reduce, layers):
            finite, start = torch.from_numpy(result).isfinite().flatten(1).all(1).tolist(), 0
            for item in batch:
                end = start + rows_of(item)
                if not all(finite[start:end]):
                    cause = "the weights hold NaN, or an activation overflowed"
                    raise GenerationError(f"The result for input {index} is not finite in {self._model.dtype}: {cause}")
                yield result[start:end]
                index, start = index + 1, end
