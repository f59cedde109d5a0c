"""The E2B API's network rules, and its routing by Host."""

import sys

import trustme

from support.engines import run
from support.harness import Served

OTHER = "11.22.33.45"
TRY = """if True:
    import socket, sys
    for host in sys.argv[1:]:
        try:
            (link := socket.create_connection((host, 7), 20)).send(b"x")
            link.recv(1) and print(host)
        except OSError: pass
"""

# It runs in a process of its own, since the SDK's threads must start within the world.
PROGRAM = """if True:
    import e2b_code_interpreter, sys, urllib.request as web
    from e2b import ALL_TRAFFIC

    def reached(sbx):
        shell = ["python", "-c", sys.argv[1], "a.site.test", "b.site.test"]
        print(",".join(sbx.commands.run(sys.argv[2], shell=shell).stdout.split()))

    with e2b_code_interpreter.Sandbox.create() as sbx:
        reached(sbx)
        for rules in (
            {"allow_out": ["b.site.test"], "deny_out": [ALL_TRAFFIC]},
            {"allow_internet_access": True},
            {"allow_internet_access": True, "deny_out": ["11.22.33.0/24"], "allow_out": [sys.argv[2]]},
            {"allow_internet_access": False},
            {},
        ):
            sbx.update_network(rules)
            reached(sbx)
        sbx.files.write("index.html", "page")
        sbx.commands.run("python -m http.server 3000 & until (: </dev/tcp/127.0.0.1/3000); do sleep 0.02; done")
        for url in (f"https://{sbx.get_host(3000)}", sbx.download_url("index.html")):
            print(url.split("-")[0], web.urlopen(url).read().decode(), sbx.run_code("6 * 7").text)
"""


def test_with_only_a_domain_the_sdk_finds_the_api_and_ports_over_tls_and_its_rules_hold(own, scratch):
    own.configure('e2b.allow = ["a.site.test"]')
    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch / "ca.pem")
    authority.issue_cert("*.site.test").private_key_and_cert_chain_pem.write_to_path(scratch / "cert.pem")
    with Served(own, "--listen", "0.0.0.0:8443", "--tls-cert", scratch / "cert.pem") as served:
        variables = f"E2B_API_KEY={served.key().key}", "E2B_DOMAIN=site.test:8443", f"SSL_CERT_FILE={scratch}/ca.pem"
        said = run("env", *variables, sys.executable, "-c", PROGRAM, TRY, OTHER).splitlines()
    assert said == [
        *("a.site.test", "b.site.test", f"a.site.test,b.site.test,{OTHER}", OTHER, "", "a.site.test"),
        *("https://3000 page 42", "https://49983 page 42"),
    ]
