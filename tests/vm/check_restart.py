"""What holds under the unit in deploy/."""

import subprocess

from sandyard import Client


def test_a_process_outlives_a_restart_of_the_service(client: Client) -> None:
    with client.create() as box:
        process, before = box.spawn("read word; echo $word"), client.server_status().pid
        subprocess.run(["systemctl", "restart", "sandyard"], check=True)
        process.write(b"still here\n")
        assert process.wait().stdout == "still here\n"
    assert (client.server_status().pid != before, client.server_status().url) == (True, "http://127.0.0.1:8700")
