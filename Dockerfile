FROM python:3.15-slim AS build
WORKDIR /build
COPY . source/
RUN python -m pip wheel --no-deps --wheel-dir dist ./source
RUN python -m venv --without-pip /opt/pulse \
    && python -m pip --python /opt/pulse/bin/python install --no-cache-dir \
        --constraint source/constraints.txt "$(echo dist/*.whl)[postgres]"

FROM python:3.15-slim AS runtime
# The systemd package provides journalctl, which reads a mounted journal.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends systemd \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 pulse \
    && useradd --uid 10001 --gid pulse --home-dir /data pulse \
    && install --directory --owner pulse --group pulse --mode 700 /data
COPY --from=build /opt/pulse /opt/pulse
ENV PATH=/opt/pulse/bin:$PATH PULSE_HOME=/data PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
EXPOSE 4280
HEALTHCHECK --interval=60s --timeout=30s --start-period=60s CMD pulse health || exit 1
CMD ["pulse", "up"]

# For compose.yaml. Docker copies the initial configuration into a new volume.
FROM runtime AS host-monitor
COPY --chown=10001:10001 container.toml /data/pulse.toml
VOLUME /data

FROM runtime AS standalone
VOLUME /data
