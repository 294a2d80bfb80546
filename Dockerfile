# The slim server, for a CPU. docs/serving.md says how to run it.
FROM python:3.14-slim
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

WORKDIR /source
COPY requirements-serve.txt .
RUN pip install --requirement requirements-serve.txt
COPY pyproject.toml README.md ./
COPY engram_deploy engram_deploy
RUN pip install --no-deps . && useradd --create-home engram

USER engram
WORKDIR /home/engram
EXPOSE 8000
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health')"]
# On this address, the server starts only with a key, or with --no-api-key.
ENTRYPOINT ["engram-deploy", "serve", "--host", "0.0.0.0"]
CMD ["/bundle"]
