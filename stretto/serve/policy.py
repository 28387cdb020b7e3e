"""Who may call a server, and how much they may ask for."""

import dataclasses
import ipaddress
from dataclasses import dataclass, field
from typing import Any

from stretto.engine.options import check_number


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"limit": meaning})


@dataclass(frozen=True)
class Policy:
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False  # without this or a key, only callers that name a loopback host are served

    max_body_bytes: int = _limit(4 << 20, "The size of a request.")
    max_prompts: int = _limit(2048, "Prompts, inputs or documents in a request.")
    max_n: int = _limit(128, "Choices for each prompt.")
    max_beams: int = _limit(8, "A request's num_beams.")
    max_stops: int = _limit(16, "Stop strings in a request.")
    max_stop_length: int = _limit(128, "Characters in a stop string.")
    max_logprobs: int = _limit(1 << 20, "Logprobs that a reply could hold, alternatives included.")
    max_pixels: int = _limit(1 << 26, "Pixels in all of a request's images.")
    max_queue: int = _limit(4096, "A model's sequences and inputs, running or waiting.")
    max_requests: int = _limit(1024, "Requests being read, run or answered.")
    client_timeout: int = _limit(60, "Seconds for a client to send its body, or to take the next part of a reply.")
    shutdown_timeout: int = _limit(300, "Seconds that running requests get after SIGTERM.")

    def __post_init__(self) -> None:
        for name in LIMITS:
            check_number(name, getattr(self, name), int, 1)
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("The API key is empty")

    @property
    def loopback_only(self) -> bool:
        return self.api_key is None and not self.allow_unauthenticated


LIMITS = {
    limit.name: f"{limit.metadata['limit']} The default is {limit.default:,}."
    for limit in dataclasses.fields(Policy)
    if limit.metadata
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
