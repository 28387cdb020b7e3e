"""Two replicas on a Ray of their own. Each opens a port on every address, so this runs only where loopback is all:

unshare -rn sh -c "ip link set lo up && pytest -m slow tests/serve/test_replicas.py"
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import stretto
from tests.serve.servers import Server, eventually

INTERFACES = [name for name, state in psutil.net_if_stats().items() if state.isup]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra [ray]"),
    pytest.mark.skipif(INTERFACES != ["lo"], reason="needs a network namespace with only loopback"),
]

DRIVER = """
import sys
import ray
from ray import serve
from stretto.serve.policy import Policy
from stretto.serve.replicas import application

model, port, home = sys.argv[1:]
ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1", _temp_dir=home,
)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
serve.run(application(model, replicas=2, gpus=0, policy=Policy(api_key="sesame"), device="cpu"))
print("ready", flush=True)
sys.stdin.read()
serve.shutdown()
ray.shutdown()
"""


@pytest.fixture
def cluster(checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray's sockets go in it
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "PYTHONPATH": str(Path(stretto.__file__).parent.parent),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it keeps Ray from looking for an outside address
            "RAY_SERVE_ENABLE_HA_PROXY": "0",  # which would listen on every address
        }
        command = [sys.executable, "-c", DRIVER, str(checkpoint()), str(port), home]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
            assert b"ready\n" in driver.stdout
            yield Server(port, "sesame")
            driver.communicate()


def test_two_replicas_share_the_requests_and_agree_with_the_engine(cluster, checkpoint):
    prompts = [f"the {'fox ' * count}" for count in range(32)]
    expected = [done.text for done in stretto.Engine(checkpoint(), "cpu").generate(prompts, max_new_tokens=12)]

    def stream(prompt):
        request = dict(model=str(checkpoint()), prompt=prompt, max_tokens=12, temperature=0, stream=True)
        return "".join(chunk.choices[0].text for chunk in cluster.client.completions.create(**request))

    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(stream, prompts)) == expected
    counts = [cluster.metric("stretto_generated_tokens_total") for _ in range(20)]  # each is one replica's
    assert all(0 < count < 32 * 12 for count in counts)
    assert cluster.call("/v1/completions", {"prompt": ""})[0] == 400
    assert cluster.call("/v1/models", None, {"authorization": ""})[0] == 401

    leaving = cluster.open("/v1/completions", {"prompt": "a", "n": 100, "max_tokens": 150, "stream": True})
    assert json.loads(leaving.getresponse().readline()[6:])["choices"]
    leaving.close()
    eventually(lambda: cluster.metric("stretto_requests_total", status="499"))
