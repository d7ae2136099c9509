# docker build --target cpu -t shardattn:cpu .
# docker build --target cuda -t shardattn:cuda .
ARG BASE=debian:12-slim
ARG CUDA_TOOLKIT=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${BASE} AS tools
WORKDIR /src
COPY run ./
COPY deploy/image/install-packages.sh /usr/local/bin/
# The packages are those that ./run installs. pip fetches CuTe's headers.
RUN packages=$(grep -Pzo '\nbuild_packages=\(\K[^)]+' run) && install-packages.sh $packages python3-pip python3-venv
COPY tools/toolchain* tools/
RUN tools/toolchain.sh /opt/toolchain
COPY . .

FROM tools AS build-cpu
RUN --mount=type=cache,target=/root/.cache/ccache \
    deploy/image/build.sh -DSHARDATTN_CUDA=OFF

# Only the toolkit comes from NVIDIA's image, so both targets have one compiler and one set of libraries.
FROM ${CUDA_TOOLKIT} AS toolkit
FROM tools AS build-cuda
# The GPU architectures, such as "80;90". CMake reads it, and without it builds for Hopper.
ARG CUDAARCHS
RUN --mount=type=cache,target=/root/.cache/ccache --mount=type=bind,from=toolkit,source=/usr/local,target=/nvidia \
    ln -s /nvidia/cuda-*.* /usr/local/cuda && PATH=$PATH:/usr/local/cuda/bin deploy/image/build.sh -DSHARDATTN_CUDA=ON

FROM ${BASE} AS runtime
LABEL org.opencontainers.image.title=shardattn \
      org.opencontainers.image.description="Attention over a KV cache that is spread across machines"
RUN groupadd --gid 10001 shardattn && useradd --uid 10001 --gid 10001 --shell /usr/sbin/nologin shardattn
EXPOSE 50051 9090
ENTRYPOINT ["shardattn-server"]
CMD ["--help"]

FROM runtime AS cuda
RUN --mount=type=bind,from=build-cuda,source=/out,target=/out \
    xargs /out/install-packages.sh </out/packages && cp -r /out/bin /out/lib /usr/local && ldconfig
# CUDA's runtime is linked in, and NVIDIA's container toolkit mounts the driver. NVIDIA_VISIBLE_DEVICES stays
# unset: NVIDIA's own images say "all", which hands every GPU to a container that asked for none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM runtime AS cpu
RUN --mount=type=bind,from=build-cpu,source=/out,target=/out \
    xargs /out/install-packages.sh </out/packages && cp -r /out/bin /out/lib /usr/local && ldconfig
USER 10001:10001
