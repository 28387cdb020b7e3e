"""Who holds which page of the KV cache. Full pages outlive their request, for later prompts that start the same way."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def extend_page_keys(keys: list[bytes], tokens: Sequence[int], pages: int, page_size: int) -> None:
    """Make `keys` cover the first `pages` pages. A key stands for a page's tokens and for all that came before them."""
    for page in range(len(keys), pages):
        own = array("i", tokens[page * page_size : (page + 1) * page_size]).tobytes()
        keys.append(hashlib.blake2b((keys[-1] if keys else b"") + own, digest_size=16).digest())


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages
        self._holders = [0] * pages
        self._blank = list(reversed(range(pages)))  # a stack, so that few distinct pages are ever touched
        self._reusable: OrderedDict[int, None] = OrderedDict()  # published and unheld, longest unused first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._reusable)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._reusable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest published prefix."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def count_held(self, pages: Sequence[int]) -> int:
        """How many of these can be shared without lowering `free`."""
        return sum(self._holders[page] > 0 for page in pages)

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._reusable.pop(page, None)
            self._holders[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a sequence's end is evicted first: it is no use without the start
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._reusable[page] = None
                else:
                    self._blank.append(page)

    def forget_prefixes(self) -> None:
        self._blank.extend(self._reusable)
        for table in (self._reusable, self._page_of, self._key_of):
            table.clear()
