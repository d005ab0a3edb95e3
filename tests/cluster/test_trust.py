"""The cluster secret, and what does not have it."""

import socket
import subprocess

import psutil

from tests.support.checkpoints import random_prompt
from tests.support.processes import PD, error_line, node, router, wait_until

OLD, NEW = "old-secret-0123456789", "new-secret-0123456789"


def secret_file(directory, *secrets):
    path = directory / "-".join(secret[:3] for secret in secrets)
    path.write_text("\n".join(secrets) + "\n")
    return path


def test_a_rotation_goes_through_two_valid_secrets_and_then_shuts_out_the_old_one(tiny, tmp_path):
    old, both, new = (secret_file(tmp_path, *secrets) for secrets in ([OLD], [OLD, NEW], [NEW]))
    with (
        router(tiny, secret_file=old) as before,
        node("decode", tiny, before.control, secret_file=both, node_id="decode") as decode,
        node("prefill", tiny, before.control, secret_file=old) as prefill,
    ):
        wait_until(lambda: len(before.nodes()) == 2, 240)
        expected = before.complete(random_prompt(50))
        wait_until(lambda: before.total("kv_bytes_received"))
        before.process.popen.terminate()
        before.process.popen.wait(60)

        with router(tiny, secret_file=new, control_port=before.control.split(":")[1]) as after:
            assert after.complete(random_prompt(50)) == expected
            after.process.expect("refused a control connection: it has another secret")
            prefill.expect("does it have another secret")
            assert [each["role"] for each in after.nodes()] == ["decode"]

            for process in (before.process, after.process, decode, prefill):
                assert "secret-0123" not in process.log
            assert "secret-0123" not in str(psutil.Process(decode.popen.pid).cmdline())

            drain = ["drain", "decode", "--url", after.url]
            assert "refused the secret" in error_line(*drain)
            assert "refused the secret" in error_line(*drain, "--secret-file", old)
            assert "the router has decode" in error_line("drain", "other", "--url", after.url)
            subprocess.run([PD, *drain, "--secret-file", both], check=True)
            assert decode.popen.wait(60) == 0


def test_garbage_and_a_node_of_another_dtype_are_refused_and_the_cluster_serves_on(tiny):
    with (
        router(tiny) as cluster,
        node("decode", tiny, cluster.control, transport="tcp") as decode,
        node("prefill", tiny, cluster.control, transport="tcp"),
    ):
        wait_until(lambda: len(cluster.nodes()) == 2, 240)
        http_ports = {int(url.rpartition(":")[2]) for url in (cluster.url, cluster.nodes("decode")[0]["url"])}
        for process in (cluster.process, decode):
            listening = [
                each for each in psutil.Process(process.popen.pid).net_connections() if each.status == "LISTEN"
            ]
            for address in [each.laddr for each in listening if each.laddr.port not in http_ports]:
                assert address.ip == "127.0.0.1"
                with socket.create_connection(address) as connection:
                    connection.sendall(b"garbage " * 100)
            process.expect("refused a control connection")
        decode.expect("refused a tcp link")

        with node("prefill", tiny, cluster.control, dtype="float32") as misfit:
            misfit.expect("pd: error: .*float32.*bfloat16")
        cluster.process.expect("refused .*float32.*bfloat16")

        assert len(cluster.complete(random_prompt(50))) == 8
        wait_until(lambda: cluster.total("kv_bytes_received"))


def test_an_address_beyond_loopback_needs_a_secret(tiny):
    """Each is refused before anything is bound or dialled."""
    for command in (["serve", "--cluster-host", "0.0.0.0"], ["router", "--cluster-host", "0.0.0.0"]):
        assert "0.0.0.0 is not a loopback address, so the cluster needs a secret" in error_line(*command, tiny)
