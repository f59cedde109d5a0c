# A web application with PostgreSQL and Redis. It runs unchanged with `docker compose up`, or with:
#   sandyard compose up --allow package-indexes
services:
  web:
    build: .
    ports: ["8000:8000"]
    environment:
      DATABASE_URL: postgresql://postgres:guestbook@db/postgres
      REDIS_URL: redis://cache
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
      interval: 2s
      retries: 15
    networks: [default, data]

  db:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: guestbook
    volumes: ["entries:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready --host 127.0.0.1
      interval: 2s
      retries: 15
    networks: [data]

  cache:
    image: redis:7
    healthcheck:
      test: redis-cli ping
      interval: 2s
      retries: 15
    networks: [data]

networks:
  data: {internal: true}

volumes:
  entries:
