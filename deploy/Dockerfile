# The server. Build it from the top of the repository:  docker build -f deploy/Dockerfile -t sandyard .
ARG BASE=debian:12-slim

FROM $BASE AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates git python3 && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-venv
COPY LICENSE README.md constraints.txt pyproject.toml /source/
COPY native /source/native
COPY src /source/src
RUN python3 -m venv /opt/sandyard \
    && /opt/sandyard/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[docker,kubernetes,postgres,s3,ssh]'

FROM runtime
COPY --from=build /opt/sandyard /opt/sandyard
RUN useradd --uid 10001 --create-home sandyard && install -d -o sandyard -m 700 /var/lib/sandyard
ENV PATH=/opt/sandyard/bin:/usr/local/bin:/usr/bin:/bin SANDYARD_HOME=/var/lib/sandyard/home
USER 10001:10001
VOLUME /var/lib/sandyard
EXPOSE 8700
ENTRYPOINT ["sandyard"]
CMD ["serve", "--listen", "0.0.0.0:8700"]
