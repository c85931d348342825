from urllib.parse import urlsplit

import httpx2
import pytest

from skillyard.errors import Invalid
from skillyard.stack.flower import Login
from skillyard.stack.parts import Command
from skillyard.stack.ports import free_port
from skillyard.testing.cluster import wait_until
from support.processes import listening_hosts, taken_port


def test_flower_alone_is_on_loopback_behind_a_generated_password_and_read_only(make_cluster):
    cluster, port = make_cluster(), free_port()
    flower = Command("flower", cluster.directory, cluster.env, ["flower", "--port", str(port)])
    flower.spawn()
    try:
        assert wait_until(lambda: listening_hosts(flower.pid)) == {"127.0.0.1"}
        password = (cluster.directory / "home" / "stack" / "flower-password").read_text()
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http:
            for path in ["/", "/tasks", "/broker", "/api/tasks", "/api/workers", "/metrics"]:
                assert http.get(path).status_code == 401, path
                assert http.get(path, auth=("skillyard", "guess")).status_code == 401, path
            http.auth = ("skillyard", password)
            assert http.get("/api/tasks").json() == {}
            assert "flower_" in http.get("/metrics").text
            assert http.post("/api/task/send-task/anything", json={}).status_code == 403
        assert password not in flower.log()
    finally:
        flower.stop()
    assert flower.wait() == 0


def test_flower_does_not_show_the_brokers_password(make_cluster):
    cluster = make_cluster()
    cluster.start_worker()
    flower = cluster.start_flower()
    with httpx2.Client(base_url=flower.url, trust_env=False, timeout=30) as http:
        wait_until(lambda: "broker_url" in http.get("/api/workers?refresh=1").text)
        [worker] = http.get("/api/workers").json()
        pages = [http.get(path).text for path in ["/broker", f"/worker/{worker}", "/api/workers"]]
    for url in (cluster.broker_url, cluster.database_url):
        assert not [page for page in pages if urlsplit(url).password in page]


def test_flower_on_a_taken_port_says_so(make_cluster):
    with taken_port() as port:
        done = make_cluster().cli("flower", env={"SKILLYARD_FLOWER_URL": f"http://a:b@127.0.0.1:{port}"})
    assert done.returncode == 1
    assert f"error: Cannot listen on 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize(
    "url", ["http://host:5555", "http://me@host", "http://me:é@host", "http://a:b@host:x"]
)
def test_a_flower_url_without_usable_credentials_is_refused(url):
    with pytest.raises(Invalid, match="USER:PASSWORD"):
        Login.from_url(url)


def test_a_flower_password_may_be_percent_encoded():
    assert Login.from_url("http://me:p%40ss,word@host:81") == Login("me", "p@ss,word", 81)
