FROM python:3.11.13-slim-bookworm

RUN useradd --uid 10001 --create-home statelog \
    && install --directory --owner statelog /var/lib/statelog
COPY . /source
RUN pip install --no-cache-dir --constraint /source/requirements.lock "/source[server]"

USER 10001
WORKDIR /var/lib/statelog
ENTRYPOINT ["statelog"]
CMD ["--help"]
