# Any Debian with micromamba on PATH will do as the base.
ARG BASE=mambaorg/micromamba:latest
FROM ${BASE}

USER root
COPY environment.yml /opt/gpmpi/
RUN micromamba env create --yes --quiet --prefix /opt/env --file /opt/gpmpi/environment.yml \
    && micromamba clean --all --yes
ENV PATH=/opt/env/bin:$PATH OMP_NUM_THREADS=1

COPY pyproject.toml README.md /opt/gpmpi/
COPY gpmpi /opt/gpmpi/gpmpi
COPY configs /opt/gpmpi/configs
RUN pip install --quiet --root-user-action=ignore --no-deps --no-build-isolation /opt/gpmpi \
    && useradd --create-home --uid 1000 solver \
    && install --directory --owner solver /data

USER solver
ENV HOME=/home/solver
WORKDIR /data
RUN gpmpi compile
ENTRYPOINT []
CMD ["mpiexec", "-n", "2", "gpmpi", "run", "/opt/gpmpi/configs/elliptic.toml"]
