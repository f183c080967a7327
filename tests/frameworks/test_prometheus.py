"""A real Prometheus reads the monitor's file through a real node-exporter, both on loopback."""

import contextlib
import json
import re
import subprocess
import urllib.parse
import urllib.request

import psutil
import pytest

from testbed.lab import ROOT, eventually
from testbed.standin import GiB, Gpu, MiB

DOCS = (ROOT / "docs/usage.md").read_text()
#: It has 16 GiB for leases.
CARD = Gpu(memory=16 * GiB + 256 * MiB)
ODD_NAME = 'a"b\\n} 1 #\u5b66'
CONFIG = """
global: {{scrape_interval: 1s}}
scrape_configs: [{{job_name: node, static_configs: [{{targets: ["{exporter}"]}}]}}]
"""


@pytest.fixture
def lab(build):
    """Its folder has the metrics of two users' leases, an outsider, a waiter and a lost GPU."""
    lab = build(CARD, CARD, Gpu(lost=True), context=GiB)

    def process_of(user, **settings):
        process = lab.process(**settings)
        process(f"import pwd; pwd.getpwuid = lambda uid: pwd.struct_passwd([{user!r}] + [''] * 6)")
        return process

    process_of("first")("dev = acquire(devices=[0]); cuda.context()")
    process_of("first")("dev = acquire(0.25, devices=[1])")
    process_of(ODD_NAME, GPUSESSION_IDLE="0.1s")("dev = acquire(0.5, devices=[1]); cuda.context()")
    lab.outsider(1, GiB)
    process_of("first").wait_in_line("acquire()")
    eventually(lambda: any(lease["idle_seconds"] for lease in lab.leases()))
    lab.env["GPUSESSION_USAGE"] = str(lab.folder / "usage.db")
    done = lab.command("monitor", "--once", "--prometheus", lab.folder / "gpusession.prom")
    assert done.returncode == 0, done.stderr
    return lab


@contextlib.contextmanager
def server(program, *arguments):
    """It chooses its own port, since one that we chose could be taken before it starts."""
    with subprocess.Popen([program, "--web.listen-address=127.0.0.1:0", *arguments]) as process:
        try:
            sockets = eventually(psutil.Process(process.pid).net_connections, within=60)
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            [port] = (each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def query(lab):
    collector = "--collector.textfile", f"--collector.textfile.directory={lab.folder}"
    with server("prometheus-node-exporter", "--collector.disable-defaults", *collector) as exporter:
        config = lab.folder / "prometheus.yml"
        config.write_text(CONFIG.format(exporter=exporter))
        storage = f"--storage.tsdb.path={lab.folder / 'data'}"
        with server("prometheus", f"--config.file={config}", storage) as prometheus:
            no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def query(text):
                """The values by user."""
                url = f"http://{prometheus}/api/v1/query?query={urllib.parse.quote(text)}"
                with no_proxy.open(url) as answer:
                    series = json.load(answer)["data"]["result"]
                return {each["metric"].get("user"): float(each["value"][1]) for each in series}

            def has_scraped():
                with contextlib.suppress(OSError):
                    return query("gpusession_up")

            eventually(has_scraped, within=60)
            yield query


def test_promtool_accepts_the_metrics_and_the_docs_list_them(lab):
    text = (lab.folder / "gpusession.prom").read_bytes()
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
    names = re.findall(r"^# TYPE (\w+)", text.decode(), re.MULTILINE)
    assert names == re.findall(r"^\| `(gpusession_\w+)`", DOCS, re.MULTILINE)


def test_the_queries_of_the_docs_give_the_right_figures(lab, query):
    held, idle, unleased, waiting, age = map(query, re.findall(r"```promql\n(.*)\n```", DOCS))
    me = lab.status()["gpus"][1]["outsiders"][0]["user"]
    assert held == {"first": 1.25, ODD_NAME: 0.5, me: 0}
    assert idle == {"first": 0, ODD_NAME: 0.5, me: 0}
    assert unleased == {"first": 0, ODD_NAME: 0, me: 0.125}
    assert list(waiting) == ["first"]
    assert 0 < age[None] < 180
    assert query("sum(gpusession_gpu_up)") == {None: 2}
    assert query("node_textfile_scrape_error") == {None: 0}
