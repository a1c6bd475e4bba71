import os

from tests.support.projects import trinity
from tests.support.server import ModelServer


def test_a_proxy_gets_the_models_traffic_and_none_of_the_private_prefect_servers(project, server, tmp_path):
    with ModelServer() as proxy:
        seen, answer = [], proxy.finish_request
        proxy.finish_request = lambda *connection: (seen.append(1), answer(*connection))
        address = proxy.url.removesuffix("/v1")
        proxies = {
            name: address for kind in ("http", "https", "all") for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
        }
        variables = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"} | proxies
        done = trinity("explore", project, "--out", tmp_path / "run", env=variables)
    assert done.returncode == 0, done.stderr
    assert (len(seen), len(proxy.requests), server.requests) == (10, 10, [])
