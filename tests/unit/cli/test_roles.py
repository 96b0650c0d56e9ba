import socket

from tests.helpers.cli import run_cli


def test_serve_with_port_in_use_prints_advice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_cli("serve", "--port", listener.getsockname()[1], "--data-dir", tmp_path)
    assert "Choose another --port" in result.output


def test_api_without_keys_rejects_non_loopback_host():
    assert "Set SWISHPRESS_API_KEYS" in run_cli("api", "--host", "0.0.0.0", "--port", 0).output


def test_worker_with_invalid_setting_prints_name_but_not_value(monkeypatch):
    monkeypatch.setenv("SWISHPRESS_API_KEYS", "a-key-without-an-owner")
    output = run_cli("worker").output
    assert "SWISHPRESS_API_KEYS" in output
    assert "a-key-without" not in output
