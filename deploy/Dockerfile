# For JetPack 6. Build it on a Jetson, from the repository's root: docker build -f deploy/Dockerfile -t abreast:jetson .
# The driver's libraries are mounted only at run time, so nothing here may import TensorRT or build an engine.
ARG BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0

FROM ${BASE} AS jetpack
ARG DEBIAN_FRONTEND=noninteractive
# The NVIDIA runtime mounts NvSci and the DLA's driver from the host, but not libcudla.
# It also mounts the GStreamer elements of the video decoder. They need GStreamer itself, its parsers, and kmod.
RUN set -eu; \
    cuda=$(readlink -f /usr/local/cuda); \
    missing=""; \
    [ -s "$cuda/lib64/libcudla.so.1" ] || missing="libcudla-$(echo "${cuda##*-}" | tr . -)"; \
    python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("tensorrt"))' \
        || missing="$missing python3-libnvinfer"; \
    apt-get update; \
    apt-get install -y --no-install-recommends ca-certificates python3 $missing \
        gstreamer1.0-plugins-base gstreamer1.0-plugins-bad kmod; \
    rm -rf /var/lib/apt/lists/*; \
    [ -s "$cuda/lib64/libcudla.so.1" ] \
        || { echo "There is no libcudla in $cuda. Set BASE to an l4t-jetpack image." >&2; exit 1; }

FROM jetpack AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev python3-venv
# The dependencies come first, so that a change of the code does not compile PyCUDA again.
COPY deploy/install.sh /src/deploy/
COPY deploy/lock /src/deploy/lock
RUN sh /src/deploy/install.sh jetson /opt/abreast --dependencies
COPY . /src
RUN sh /src/deploy/install.sh jetson /opt/abreast

FROM jetpack
# The device nodes belong to video and render. The number of render differs between hosts, so it is added at run time.
RUN useradd --uid 10001 --user-group --groups video --no-log-init --home-dir /var/lib/abreast abreast \
    && install -d -o abreast -g abreast /var/lib/abreast
COPY --from=build /opt/abreast /opt/abreast
ENV PATH=/opt/abreast/bin:$PATH ABREAST_HOME=/var/lib/abreast
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=all
USER abreast
WORKDIR /var/lib/abreast
VOLUME /var/lib/abreast
EXPOSE 8000
# A first start builds the engines, which takes minutes. The first success ends the start period.
HEALTHCHECK --start-period=30m --interval=15s --timeout=10s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/v2/health/ready'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["abreast"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
