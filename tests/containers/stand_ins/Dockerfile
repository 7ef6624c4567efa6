# Stand-ins for the official images, from Debian's packages. Each copies what compose.yaml and our Dockerfile rely on:
# the user, the folders and their owners, the entry point, and BusyBox's shell and wget.
FROM draftmesh-stand-in:debian AS python
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libpython3-dev python-is-python3 python3-pip \
    && rm -r /var/lib/apt/lists/* /usr/lib/python3.11/EXTERNALLY-MANAGED /usr/lib/python3.11/config-*/*.a \
    && find /usr -name '*.pyc' -delete
# The host may reach PyPI and the hub through a mirror with a certificate of its own.
COPY trusted.pem /etc/ssl/
ENV LANG=C.UTF-8 PIP_CERT=/etc/ssl/trusted.pem SSL_CERT_FILE=/etc/ssl/trusted.pem

FROM python AS busybox
RUN groupadd --gid 1000 redis && useradd --uid 999 --gid redis redis \
    && apt-get update && apt-get install -y --no-install-recommends busybox prometheus redis-server \
    && ln -sf busybox /bin/sh && ln -s /bin/busybox /usr/local/bin/wget

FROM busybox AS redis
RUN install -d -o redis -g redis /data
WORKDIR /data
ENTRYPOINT ["setpriv", "--reuid=redis", "--regid=redis", "--clear-groups"]

FROM busybox AS prometheus
RUN install -d -o nobody -g nogroup /prometheus
USER nobody
ENTRYPOINT ["prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]

# Debian has no Grafana.
FROM busybox AS grafana
RUN install -d -o 472 -g 0 /var/lib/grafana /var/lib/grafana/plugins
COPY grafana.py /
USER 472
ENTRYPOINT ["python", "/grafana.py"]
