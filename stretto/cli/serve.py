"""`stretto serve`."""

import importlib.util
from typing import Annotated, Any

import typer

from stretto.cli.flags import ENGINE_FLAGS, Flags, with_flags
from stretto.serve.policy import LIMITS, Policy

LIMIT_FLAGS: Flags = {name: (int, meaning) for name, meaning in LIMITS.items()}
SERVING_FLAGS: Flags = ENGINE_FLAGS | {
    "max_step_tokens": (int, "The most tokens in one step. Fewer keep streams smoother beside long prompts."),
    "random_weights": (bool, "For benchmarks: only config.json is needed."),
}


@with_flags(Engine=SERVING_FLAGS, Limits=LIMIT_FLAGS)
def serve(
    models: Annotated[list[str], typer.Argument(help="Hub names or folders. Requests name them as they are typed.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="STRETTO_API_KEY", help="The key that clients send.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve other machines without a key.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve models over an OpenAI-compatible HTTP API."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ValueError("The server needs more packages. Install Stretto with the extra [serve]")
    from stretto.serve import server

    given = {name: value for name, value in flags.items() if value is not None}
    policy = Policy(api_key, allow_unauthenticated, **{name: given.pop(name) for name in LIMITS if name in given})
    server.serve(models, host, port, policy, **given)
