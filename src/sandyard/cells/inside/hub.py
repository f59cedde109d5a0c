"""Keeps one user's contexts, each with an interpreter that it feeds, interrupts and replaces.

An interpreter reads each cell from one descriptor, and writes its events as lines of JSON to another.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import queue
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from typing import Any, Callable, Dict

Event = Dict[str, Any]

MOST_CONTEXTS = 32
INTERRUPTS = 3  # a second apart, and then the interpreter is killed
CANCEL: Event = {"type": "cancel"}

languages: dict[str, Any] = {}
contexts: dict[str, Context] = {}
contexts_lock = threading.Lock()


class RefusedError(Exception):
    """Its arguments are a code, a subtype and a message."""


def in_thread(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Interpreter:
    """Between cells `sink` is None, and what its processes print is dropped."""

    def __init__(self, language: str, cwd: str) -> None:
        self.language, self.count, self.alive = language, 0, True
        self.sink: queue.Queue[Event] | None = None
        self.lock = threading.Lock()
        (cells, self._cells), (self._events, events) = os.pipe(), os.pipe()
        argv, source = languages[language]["argv"], languages[language]["source"]
        ours = {"SANDYARD_KERNEL": source, "SANDYARD_CELLS": str(cells), "SANDYARD_EVENTS": str(events)}
        try:
            self._process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**os.environ, **ours},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[cells, events],
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._cells)
            os.close(self._events)
            if error.filename == cwd:
                message = f"{cwd!r} cannot be the working folder: {error.strerror}"
                raise RefusedError("INVALID_ARGUMENT", "bad_path", message) from None
            message = f"{language} needs {argv[0]} in the sandbox, which did not start: {error.strerror}"
            raise RefusedError("UNSUPPORTED", "no_interpreter", message) from None
        finally:
            os.close(cells)
            os.close(events)
        in_thread(self._pump)

    def _emit(self, event: Event) -> None:
        with self.lock:
            sink, self.alive = self.sink, event["type"] != "died"
            if event["type"] in ("done", "died"):
                self.sink = None
        if sink:
            sink.put(event)

    def _close_at_exit(self, fd: int) -> None:
        self._process.wait()
        os.close(fd)

    def _pump(self) -> None:
        assert self._process.stdout and self._process.stderr
        streams = {self._process.stdout.fileno(): "stdout", self._process.stderr.fileno(): "stderr"}
        decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in streams}
        ended, ending = os.pipe()
        in_thread(self._close_at_exit, ending)
        unread, watched = bytearray(), [*streams, self._events, ended]

        def ready(timeout: float | None) -> list[int]:
            return select.select(watched, [], [], timeout)[0]

        def read(fd: int) -> bytes:
            if not (data := os.read(fd, 1 << 20)):
                watched.remove(fd)
            return data

        while True:
            seen = ready(None)
            news = read(self._events) if self._events in seen else b""
            for fd in streams.keys() & ready(0):  # what was printed before an event comes before it
                if text := decoders[fd].decode(read(fd)):
                    self._emit({"type": "printed", "stream": streams[fd], "text": text})
            unread += news
            if b"\n" in news:
                *lines, unread = unread.split(b"\n")
                for line in lines:
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        self._emit(json.loads(line))
            if ended in seen and not news:
                break
        self._emit({"type": "died", "code": self._process.returncode})
        self._process.stdout.close()
        self._process.stderr.close()
        for fd in (self._events, ended):
            os.close(fd)

    def send(self, code: str, env: dict[str, str]) -> None:
        if self.language == "bash":
            assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
            data = f"{assignments}\0{code.replace(chr(0), '')}\0".encode(errors="replace")
        else:
            data = json.dumps({"code": code, "env": env, "count": self.count}).encode() + b"\n"
        with contextlib.suppress(OSError), open(self._cells, "wb", closefd=False) as cells:
            cells.write(data)

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self.alive:
                os.killpg(self._process.pid, number)

    def __del__(self) -> None:
        if hasattr(self, "_process"):
            os.close(self._cells)


class Context:
    def __init__(self, name: str, language: str, cwd: str) -> None:
        self.facts = {"id": name, "language": language, "cwd": cwd}
        self.turn = threading.Lock()
        self.interpreter = Interpreter(language, cwd)

    def restart(self) -> None:
        old, self.interpreter = self.interpreter, Interpreter(self.facts["language"], self.facts["cwd"])
        old.signal(signal.SIGKILL)


class Run:
    """One cell, from the wait for its turn to its end."""

    def __init__(self, request: Event, say: Callable[[Event], int], events: queue.Queue[Event]) -> None:
        self._request, self._say, self._events = request, say, events
        self._deadline = time.monotonic() + (request["timeout"] or 1e9)
        self._room, self._interrupts = request["max_output"], 0
        self.end: Event = {"type": "end", "status": "ok", "execution_count": 0, "state_lost": False, "truncated": False}

    def _next(self, most: float) -> Event | None:
        """Notes a reason to stop as its status."""
        left, event = self._deadline - time.monotonic(), None
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=max(min(left, most), 0))
        if (event is CANCEL or left <= 0) and not self._is_cut_short():
            self.end["status"], self._deadline = "interrupted" if event is CANCEL else "timed_out", 0
        return None if event is CANCEL else event

    def _is_cut_short(self) -> bool:
        return self.end["status"] in ("interrupted", "timed_out")

    def _pass_on(self, event: Event) -> None:
        if event["type"] == "error":
            event = {key: str(value)[-8192:] for key, value in event.items()}
            self.end["status"] = self.end["status"] if self._is_cut_short() else "error"
            self._say(event)
        elif self.end["truncated"] or len(json.dumps(event)) > self._room:
            if event["type"] == "printed" and not self.end["truncated"]:
                self._say({**event, "text": event["text"][: self._room // 12]})
            self.end["truncated"] = True
        else:
            self._room -= self._say(event)

    def _follow(self, interpreter: Interpreter) -> None:
        while True:
            if self._is_cut_short() and time.monotonic() >= self._deadline:
                interpreter.signal(signal.SIGINT if self._interrupts < INTERRUPTS else signal.SIGKILL)
                self._interrupts, self._deadline = self._interrupts + 1, time.monotonic() + 1
            if not (event := self._next(3600)):
                continue
            if event["type"] == "done":
                return
            if event["type"] == "died":
                how = f"was killed by signal {-event['code']}" if event["code"] < 0 else f"exited with {event['code']}"
                value = f"the interpreter {how}; the next cell starts afresh"
                self._pass_on({"type": "error", "name": "InterpreterDied", "value": value, "traceback": ""})
                self.end.update(state_lost=True, status=self.end["status"] if self._is_cut_short() else "died")
                interpreter.count = 0
                return
            self._pass_on(event)

    def carry_out(self, context: Context) -> None:
        while not context.turn.acquire(timeout=0.05):
            if not self._next(0) and self._is_cut_short():
                return
        try:
            while True:
                with (interpreter := context.interpreter).lock:
                    if interpreter.alive:
                        interpreter.sink = self._events
                        break
                self.end["state_lost"] |= interpreter.count > 0
                context.restart()
            self.end["execution_count"] = interpreter.count = interpreter.count + 1
            in_thread(interpreter.send, self._request["code"], self._request["env"])
            self._follow(interpreter)
        finally:
            context.turn.release()


def add(name: str, language: str, cwd: str) -> Context:
    if len(contexts) >= MOST_CONTEXTS:
        message = f"there are {MOST_CONTEXTS} contexts, which is the limit; remove one"
        raise RefusedError("QUOTA_EXCEEDED", "too_many_contexts", message)
    contexts[name] = Context(name, language, cwd)
    return contexts[name]


def find(request: Event, cwd: str) -> Context:
    """One that is named after a language is made when it is first used."""
    name, language = request["context"] or request.get("language") or "python", request.get("language")
    if name not in contexts and name not in languages:
        message = f"there is no context {name!r}; contexts end when their sandbox is stopped, and are each user's own"
        raise RefusedError("NOT_FOUND", "context_not_found", message)
    context = contexts.get(name) or add(name, name, cwd)
    if language not in (None, context.facts["language"]):
        message = f"context {name} runs {context.facts['language']}, not {language}; give only one of them"
        raise RefusedError("INVALID_ARGUMENT", "bad_request", message)
    return context


def manage(request: Event, cwd: str) -> list[Context]:
    if request["action"] == "list":
        return [*contexts.values()]
    if request["action"] == "create":
        return [add("ctx-" + os.urandom(8).hex(), request["language"], os.path.join(cwd, request["cwd"] or cwd))]
    context = find(request, cwd)
    if request["action"] == "restart":
        context.restart()
    else:
        contexts.pop(context.facts["id"]).interpreter.signal(signal.SIGKILL)
    return [context]


def answer(caller: socket.socket) -> None:
    events: queue.Queue[Event] = queue.Queue(16)

    def say(event: Event) -> int:
        line = json.dumps(event).encode() + b"\n"
        with contextlib.suppress(OSError):
            caller.sendall(line)
        return len(line)

    def await_hang_up() -> None:
        with contextlib.suppress(OSError):
            caller.recv(1)
        events.put(CANCEL)

    with caller, caller.makefile("rb") as lines:
        if struct.unpack("3i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.getuid():
            return
        cwd, request = os.fsdecode(bytes.fromhex(lines.readline().decode())), json.loads(lines.readline())
        try:
            with contexts_lock:
                found = [find(request, cwd)] if request["action"] == "run" else manage(request, cwd)
            if request["action"] == "run":
                in_thread(await_hang_up)
                (run := Run(request, say, events)).carry_out(found[0])
                say(run.end)
            else:
                say({"type": "contexts", "items": [context.facts for context in found]})
        except RefusedError as refusal:
            say({"type": "refused", "code": refusal.args[0], "subtype": refusal.args[1], "message": refusal.args[2]})
        finally:
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)


def main() -> None:
    languages.update(json.loads(sys.stdin.buffer.readline()))
    os.chdir("/")
    listener = socket.socket(fileno=int(sys.argv[1]))
    while True:
        in_thread(answer, listener.accept()[0])


if __name__ == "__main__":
    main()
