"""A guestbook. PostgreSQL keeps its entries, and Redis counts its visits."""

import os

import psycopg
from flask import Flask, request
from redis import Redis

app = Flask(__name__)
cache = Redis.from_url(os.environ["REDIS_URL"])
database = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
database.execute("create table if not exists entries (id serial primary key, text text not null)")


@app.get("/")
def read() -> dict[str, object]:
    entries = [text for (text,) in database.execute("select text from entries order by id")]
    return {"visits": cache.incr("visits"), "entries": entries}


@app.post("/")
def sign() -> dict[str, object]:
    database.execute("insert into entries (text) values (%s)", [request.form["text"]])
    return read()
