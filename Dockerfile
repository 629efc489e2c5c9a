# Debian's SQLite can corrupt a database in WAL mode that has several writers, which SQLite fixed
# in 3.51.3. Python and SQLite therefore come from conda-forge.
FROM condaforge/miniforge3 AS python
RUN conda create --yes --prefix /opt/bfal python=3.14 "libsqlite>=3.51.3" pip

FROM debian:trixie-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates g++
COPY --from=python /opt/bfal /opt/bfal
# By default annoy compiles for the build machine's CPU, and crashes on an older one.
ENV ANNOY_COMPILER_ARGS="-D_CRT_SECURE_NO_WARNINGS,-O3,-std=c++14,-DANNOYLIB_MULTITHREADED_BUILD"
COPY . /source
RUN /opt/bfal/bin/pip install --no-cache-dir /source

FROM debian:trixie-slim
RUN useradd --uid 1000 --home-dir /data bfal && install -d -o bfal -m 700 /data
COPY --from=build /opt/bfal /opt/bfal
# The model is downloaded on first use, into the home directory.
ENV PATH=/opt/bfal/bin:$PATH HOME=/data BFAL_DATA_DIR=/data/bfal BFAL_HOST=0.0.0.0
USER 1000
VOLUME /data
EXPOSE 9090
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9090/health')"]
CMD ["bfal", "serve"]
