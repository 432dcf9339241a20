ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}
RUN pip install --quiet --no-cache-dir --root-user-action=ignore dapr==1.19.0
WORKDIR /app
COPY app.py .
ENV PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["python", "app.py", "work"]
