"""`rediss://` against a real Redis server on loopback, whose self-signed certificate is for 127.0.0.1 only."""

import shutil
import socket
import subprocess

import pytest
from kombu.exceptions import OperationalError

from bench.cluster import EXECUTABLES, find_free_ports
from bench.service import wait_until
from swishpress.jobs.queue import JobQueue
from swishpress.jobs.settings import Settings

pytestmark = pytest.mark.skipif(
    not (EXECUTABLES["redis-server"] and shutil.which("openssl")), reason="needs redis-server and openssl"
)


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """The server's port and the path of its certificate."""
    directory = tmp_path_factory.mktemp("tls")
    create_certificate = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(create_certificate.split(), cwd=directory, check=True, capture_output=True)
    (port,) = find_free_ports(1)
    flags = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no "
    flags += "--tls-cert-file cert.pem --tls-key-file key.pem --logfile log"
    with subprocess.Popen([EXECUTABLES["redis-server"], *flags.split()], cwd=directory) as server:
        try:
            wait_until(lambda: socket.create_connection(("127.0.0.1", port))).close()
            yield port, directory / "cert.pem"
        finally:
            server.kill()


@pytest.mark.parametrize("query", ["", "?ssl_ca_certs={certificate}"])
def test_queue_with_trusted_certificate_connects(tls_server, monkeypatch, query):
    port, certificate = tls_server
    if not query:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    queue = JobQueue(Settings(broker_url=f"rediss://127.0.0.1:{port}/0{query.format(certificate=certificate)}"))
    initial_length = queue.count_messages()
    queue.publish_message("auto")
    assert queue.count_messages() == initial_length + 1


@pytest.mark.parametrize("query", ["", "?ssl_check_hostname=true"])
def test_queue_with_untrusted_certificate_raises(tls_server, query):
    port, _ = tls_server
    # Database 1, because kombu pools connections by URL and another test has an open one to database 0.
    with pytest.raises(OperationalError, match=r"self.signed certificate"):
        JobQueue(Settings(broker_url=f"rediss://127.0.0.1:{port}/1{query}")).publish_message("auto")


@pytest.mark.parametrize("query", ["", "?ssl_ca_certs={certificate}"])
def test_queue_with_certificate_for_other_host_raises(tls_server, monkeypatch, query):
    port, certificate = tls_server
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    queue = JobQueue(Settings(broker_url=f"rediss://localhost:{port}/0{query.format(certificate=certificate)}"))
    with pytest.raises(OperationalError, match="Hostname mismatch"):
        queue.publish_message("auto")
