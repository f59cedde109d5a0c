FROM python:3.11-slim
RUN pip install --no-cache-dir flask 'psycopg[binary]' redis
COPY app.py .
CMD ["flask", "run", "--host", "0.0.0.0", "--port", "8000"]
