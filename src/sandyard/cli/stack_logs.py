"""Prints the output of several services' main processes, each line with its service's name."""

import codecs
import queue
import threading
import time
from collections.abc import Iterator, Mapping

from sandyard import Sandbox, SandyardError
from sandyard.cli.output import out
from sandyard.model.base import printable
from sandyard.model.errors import invalid

_LONGEST_LINE = 1 << 16


def _lines(box: Sandbox, process_id: str, *, follow: bool) -> Iterator[str]:
    decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for chunk in box.process(process_id).stream(follow=follow, allow_gaps=True):
        gap = f"\n[{chunk.skipped:,} bytes are left out]\n" if chunk.skipped else ""
        *lines, rest = (rest + gap + decoder.decode(chunk.data)).split("\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            yield rest
            rest = ""
    if rest:
        yield rest


def _log_of(box: Sandbox, *, follow: bool) -> Iterator[str]:
    """Yield the lines of every run of a main process. With `follow`, wait for further runs while the sandbox is up."""
    seen: set[str] = set()
    while True:
        for process in (each for each in box.processes() if each.main and each.id not in seen):
            seen.add(process.id)
            yield from _lines(box, process.id, follow=follow)
        if not (follow and box.info().state.up):
            return
        time.sleep(1)


def show(boxes: Mapping[str, Sandbox], *, follow: bool) -> None:
    width = max(map(len, boxes))

    def say(service: str, line: str) -> None:
        print(f"{service:<{width}} | {printable(line.removesuffix(chr(13)).expandtabs())}", flush=True)

    if follow and out.json:
        raise invalid("-o json prints one object, so it cannot follow; leave one of them out")
    if not follow:
        logs = {service: [*_log_of(box, follow=False)] for service, box in boxes.items()}
        for service, lines in () if out.json else logs.items():
            for line in lines:
                say(service, line)
        out.done(logs)
        return
    news: queue.Queue[tuple[str, str] | SandyardError | None] = queue.Queue(1024)

    def read(service: str) -> None:
        try:
            for line in _log_of(boxes[service], follow=True):
                news.put((service, line))
        except SandyardError as error:
            news.put(error)
        finally:
            news.put(None)

    for service in boxes:
        threading.Thread(target=read, args=(service,), daemon=True).start()
    for _ in boxes:
        for item in iter(news.get, None):
            if isinstance(item, SandyardError):
                raise item
            say(*item)
