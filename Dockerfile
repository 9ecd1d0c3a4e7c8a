# UNTESTED: this file has never been built. docs/installing.md has the flags that a container needs.
#
#   docker build -t stretto .
#   docker build -t stretto --build-arg STRETTO_ENV=cuda .

FROM condaforge/miniforge3 AS build
ARG STRETTO_ENV=cpu
WORKDIR /source
COPY . .
RUN ./dev package \
 && mkdir /opt/stretto \
 && tar -xf dist/stretto-*-linux-x86_64.tar.gz --strip-components=1 -C /opt/stretto
RUN if [ "$STRETTO_ENV" = cuda ]; then \
      ./dev exec sh -c 'cp -r "$CONDA_PREFIX/lib/python3.12/site-packages" /opt/stretto'; \
    fi

FROM debian:12-slim
COPY --from=build /opt/stretto /opt/stretto
ENV PATH=/opt/stretto/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /work
CMD ["stretto", "demo"]
