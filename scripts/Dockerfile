# From the repository's root: docker build --file scripts/Dockerfile --tag lorakeet .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
# Triton compiles its launchers at run time, which takes a C compiler and Python's headers.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev libgomp1 python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python3 -m venv /opt/lorakeet \
 && /opt/lorakeet/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[fleet,gateway]'

FROM runtime
COPY --from=build /opt/lorakeet /opt/lorakeet
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/cache/lorakeet lorakeet
# Only /tmp and the home folder are written to.
ENV PATH=/opt/lorakeet/bin:/usr/sbin:/usr/bin HOME=/var/cache/lorakeet
USER 10001:10001
EXPOSE 50051 8000 9400
ENTRYPOINT ["lorakeet"]
CMD ["--help"]
