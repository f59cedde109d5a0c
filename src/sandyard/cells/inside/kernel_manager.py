"""The kernel manager keeps one user's contexts, each with an interpreter that it feeds, interrupts and replaces.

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

MAX_CONTEXTS = 32
INTERRUPTS = 3  # a second apart, and then the interpreter is killed
PAUSE_THRESHOLD = 0.25  # a wait that ends this many seconds late was paused, which does not count as the cell's time
CANCEL: Event = {"type": "cancel"}

languages: dict[str, Any] = {}
contexts: dict[str, Context] = {}
contexts_lock = threading.Lock()


class RefusedError(Exception):
    """A request is refused. The arguments are an error code, a subtype and a message."""


def in_thread(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Interpreter:
    """One kernel's process. Between cells `sink` is None, and what the kernel and its children print is dropped."""

    def __init__(self, language: str, cwd: str) -> None:
        self.language = language
        self.count = 0
        self.alive = True
        self.sink: queue.Queue[Event] | None = None
        self.lock = threading.Lock()
        cells, self._cells = os.pipe()
        self._events, events = os.pipe()
        argv, source = languages[language]["argv"], languages[language]["source"]
        kernel_env = {"SANDYARD_KERNEL": source, "SANDYARD_CELLS": str(cells), "SANDYARD_EVENTS": str(events)}
        try:
            self._process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**os.environ, **kernel_env},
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
            sink = self.sink
            self.alive = event["type"] != "died"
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
        unread = bytearray()
        watched = [*streams, self._events, ended]

        def ready(timeout: float | None) -> list[int]:
            return select.select(watched, [], [], timeout)[0]

        def read(fd: int) -> bytes:
            if not (data := os.read(fd, 1 << 20)):
                watched.remove(fd)
            return data

        while True:
            seen = ready(None)
            event_data = read(self._events) if self._events in seen else b""
            for fd in streams.keys() & ready(0):  # what was printed before an event comes before it
                if text := decoders[fd].decode(read(fd)):
                    self._emit({"type": "printed", "stream": streams[fd], "text": text})
            unread += event_data
            if b"\n" in event_data:
                *lines, unread = unread.split(b"\n")
                for line in lines:
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        self._emit(json.loads(line))
            if ended in seen and not event_data:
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
        self.info = {"id": name, "language": language, "cwd": cwd}
        self.run_lock = threading.Lock()
        self.interpreter = Interpreter(language, cwd)

    def restart(self) -> None:
        old = self.interpreter
        self.interpreter = Interpreter(self.info["language"], self.info["cwd"])
        old.signal(signal.SIGKILL)


class Run:
    """One cell, from the wait for its turn to its end."""

    def __init__(self, request: Event, reply: Callable[[Event], int], events: queue.Queue[Event]) -> None:
        self._request = request
        self._reply = reply
        self._events = events
        self._deadline = time.monotonic() + (request["timeout"] or 1e9)
        self._next_wakeup = time.monotonic()
        self._bytes_left = request["max_output"]
        self._interrupts = 0
        self.end: Event = {"type": "end", "status": "ok", "execution_count": 0, "state_lost": False, "truncated": False}

    def _next(self, timeout: float) -> Event | None:
        """Wait at most `timeout` seconds for an event. A cancellation or the timeout sets the cell's status."""
        now = time.monotonic()
        event = None
        if self._deadline and (late := now - self._next_wakeup) > PAUSE_THRESHOLD:
            self._deadline += late
        left = self._deadline - now
        wait = max(min(left, timeout), 0)
        self._next_wakeup = now + wait
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout=wait)
        if (event is CANCEL or left <= 0) and not self._is_stopping():
            self.end["status"] = "interrupted" if event is CANCEL else "timed_out"
            self._deadline = 0
        return None if event is CANCEL else event

    def _is_stopping(self) -> bool:
        return self.end["status"] in ("interrupted", "timed_out")

    def _forward(self, event: Event) -> None:
        if event["type"] == "error":
            event = {key: str(value)[-8192:] for key, value in event.items()}
            self.end["status"] = self.end["status"] if self._is_stopping() else "error"
            self._reply(event)
        elif self.end["truncated"] or len(json.dumps(event)) > self._bytes_left:
            if event["type"] == "printed" and not self.end["truncated"]:
                self._reply({**event, "text": event["text"][: self._bytes_left // 12]})
            self.end["truncated"] = True
        else:
            self._bytes_left -= self._reply(event)

    def _follow(self, interpreter: Interpreter) -> None:
        while True:
            if self._is_stopping() and time.monotonic() >= self._deadline:
                interpreter.signal(signal.SIGINT if self._interrupts < INTERRUPTS else signal.SIGKILL)
                self._interrupts += 1
                self._deadline = time.monotonic() + 1
            if not (event := self._next(PAUSE_THRESHOLD)):
                continue
            if event["type"] == "done":
                return
            if event["type"] == "died":
                how = f"was killed by signal {-event['code']}" if event["code"] < 0 else f"exited with {event['code']}"
                value = f"the interpreter {how}; the next cell starts afresh"
                self._forward({"type": "error", "name": "InterpreterDied", "value": value, "traceback": ""})
                self.end.update(state_lost=True, status=self.end["status"] if self._is_stopping() else "died")
                interpreter.count = 0
                return
            self._forward(event)

    def execute(self, context: Context) -> None:
        while not context.run_lock.acquire(timeout=0.05):
            if not self._next(0) and self._is_stopping():
                return
        try:
            while True:
                interpreter = context.interpreter
                with interpreter.lock:
                    if interpreter.alive:
                        interpreter.sink = self._events
                        break
                self.end["state_lost"] |= interpreter.count > 0
                context.restart()
            interpreter.count += 1
            self.end["execution_count"] = interpreter.count
            in_thread(interpreter.send, self._request["code"], self._request["env"])
            self._follow(interpreter)
        finally:
            context.run_lock.release()


def add(name: str, language: str, cwd: str) -> Context:
    if len(contexts) >= MAX_CONTEXTS:
        message = f"there are {MAX_CONTEXTS} contexts, which is the limit; remove one"
        raise RefusedError("QUOTA_EXCEEDED", "too_many_contexts", message)
    contexts[name] = Context(name, language, cwd)
    return contexts[name]


def find(request: Event, cwd: str) -> Context:
    """Return the request's context. One that is named after a language is made when it is first used."""
    language = request.get("language")
    name = request["context"] or language or "python"
    if name not in contexts and name not in languages:
        message = f"there is no context {name!r}; contexts end when their sandbox is stopped, and are each user's own"
        raise RefusedError("NOT_FOUND", "context_not_found", message)
    context = contexts.get(name) or add(name, name, cwd)
    if language not in (None, context.info["language"]):
        message = f"context {name} runs {context.info['language']}, not {language}; give only one of them"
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
        contexts.pop(context.info["id"]).interpreter.signal(signal.SIGKILL)
    return [context]


def handle_client(caller: socket.socket) -> None:
    events: queue.Queue[Event] = queue.Queue(16)

    def reply(event: Event) -> int:
        line = json.dumps(event).encode() + b"\n"
        with contextlib.suppress(OSError):
            caller.sendall(line)
        return len(line)

    def wait_for_disconnect() -> None:
        with contextlib.suppress(OSError):
            caller.recv(1)
        events.put(CANCEL)

    with caller, caller.makefile("rb") as lines:
        if struct.unpack("3i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.getuid():
            return
        cwd = os.fsdecode(bytes.fromhex(lines.readline().decode()))
        request = json.loads(lines.readline())
        try:
            with contexts_lock:
                found = [find(request, cwd)] if request["action"] == "run" else manage(request, cwd)
            if request["action"] == "run":
                in_thread(wait_for_disconnect)
                reply({"type": "accepted"})
                run = Run(request, reply, events)
                run.execute(found[0])
                reply(run.end)
            else:
                reply({"type": "contexts", "items": [context.info for context in found]})
        except RefusedError as refusal:
            reply({"type": "refused", "code": refusal.args[0], "subtype": refusal.args[1], "message": refusal.args[2]})
        finally:
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)


def main() -> None:
    languages.update(json.loads(sys.stdin.buffer.readline()))
    os.chdir("/")
    listener = socket.socket(fileno=int(sys.argv[1]))
    while True:
        in_thread(handle_client, listener.accept()[0])


if __name__ == "__main__":
    main()
