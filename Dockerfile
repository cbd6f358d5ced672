# vLLM's server with ckptfix in front of it. The image takes the arguments of `ckptfix serve`:
#
#   docker build -t vllm-with-ckptfix .
#   docker run --gpus all --ipc host -p 8000:8000 -v /models:/models vllm-with-ckptfix /models/export -- -tp 2
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

COPY pyproject.toml README.md LICENSE /tmp/ckptfix/
COPY ckptfix /tmp/ckptfix/ckptfix
# This also installs the plugin. vLLM's own torch and transformers are kept.
RUN python3 -m pip install --no-cache-dir /tmp/ckptfix && rm -r /tmp/ckptfix
# For every host with AVX2, so that no new container compiles.
RUN python3 -m ckptfix.precompile

# Mount a volume here, or every new container converts again.
ENV CKPTFIX_MODEL_CACHE=/models/ckptfix
ENTRYPOINT ["ckptfix", "serve"]
