"""The guestbook, with a real PostgreSQL and Redis. No registry can be reached, so Debian's packages stand in for the
images that it names."""

import ssl
from pathlib import Path

import httpx2
import pytest

from support.engines import debian_root
from support.folders import folder
from support.harness import REPO

pytestmark = [pytest.mark.engines, pytest.mark.long, pytest.mark.timeout(900)]

PACKAGES = """
FROM localhost/debian:1
RUN apt-get update && apt-get install -y --no-install-recommends postgresql redis-server python3-pip python-is-python3
COPY authorities.pem /etc/
ENV PIP_CERT=/etc/authorities.pem PIP_BREAK_SYSTEM_PACKAGES=1
"""
POSTGRES = """
ENV PGDATA=/var/lib/postgresql/data
RUN install -d -o postgres -m 700 $PGDATA && ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin
USER postgres
EXPOSE 5432
CMD test -e $PGDATA/PG_VERSION || (echo $POSTGRES_PASSWORD >/tmp/p && initdb -E UTF8 --pwfile /tmp/p && \
    echo host all all all scram-sha-256 >>$PGDATA/pg_hba.conf); exec postgres -h '*'
"""
STAND_INS = {"python:3.11-slim": "", "postgres:17": POSTGRES, "redis:7": "CMD exec redis-server --protected-mode no"}


def test_the_guestbook_keeps_its_entries_across_a_stop(own, scratch, needs_users):
    own.client.images.import_(debian_root(), "localhost/debian:1")
    authorities = Path(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt").read_text()
    for number, (name, rest) in enumerate(STAND_INS.items()):
        context = folder(scratch / str(number), {"Dockerfile": PACKAGES + rest, "authorities.pem": authorities})
        own.client.images.build(context, name, allow="package-indexes")
    with own.client.stacks.up(REPO / "examples/guestbook", allow="package-indexes", ports="any") as stack:
        web = httpx2.Client(base_url=f"http://127.0.0.1:{stack.port('web', 8000)}", trust_env=False)
        assert web.post("/", data={"text": "hello"}).json() == {"entries": ["hello"], "visits": 1}
        assert stack["db"].exec("psql -U postgres -Atc 'select text from entries'").stdout == "hello\n"
        assert (stack["web"].latest.network, stack["db"].latest.network) == ("restricted", "none")
        stack.stop()
        stack.resume()
        assert web.get("/").json()["entries"] == ["hello"]
        web.close()
