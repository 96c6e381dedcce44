# From the project's root: docker build --file deploy/docker/Dockerfile --tag outpace .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --locked --profile dist --bin outpace \
    && cp target/dist/outpace /outpace

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 outpace \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/outpace --shell /usr/sbin/nologin outpace \
    && install --directory --owner outpace --group outpace --mode 700 /var/lib/outpace
COPY --from=build /outpace /usr/local/bin/outpace
COPY deploy/docker/outpace.yaml /etc/outpace/outpace.yaml
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV OUTPACE_CONFIG=/etc/outpace/outpace.yaml OUTPACE_LOG_FORMAT=json
VOLUME /var/lib/outpace
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --timeout=3s \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8081/healthz"]
ENTRYPOINT ["outpace"]
CMD ["run"]
