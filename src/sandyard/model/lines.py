"""The lines of the API's streams. Each is one JSON object, and its `type` says which."""

from typing import Literal

from pydantic import Field

from sandyard.model.base import Model
from sandyard.model.code import CodeError, Display, Ending, Printed
from sandyard.model.errors import ErrorInfo
from sandyard.model.files import FileEvent
from sandyard.model.image import ImageInfo, Progress
from sandyard.model.process import ProcessInfo


class HeartbeatLine(Model):
    """Nothing has happened for a while, and the connection is alive."""

    type: Literal["heartbeat"] = "heartbeat"


class ErrorLine(Model):
    """The stream has failed, and this is its last line."""

    type: Literal["error"] = "error"
    error: ErrorInfo


class ProcessLine(Model):
    """This first line says which process the output belongs to."""

    type: Literal["process"] = "process"
    process: ProcessInfo


class OutputLine(Model):
    """The process has written these bytes."""

    type: Literal["output"] = "output"
    stream: Literal["stdout", "stderr"]
    cursor: int = Field(description="Where these bytes end in the output. Pass it as `cursor` to read on from there.")
    data: str | None = Field(default=None, description="The bytes in base64, unless `raw` was set.")
    size: int | None = Field(default=None, description="With `raw`, this many bytes follow the line.")


class ProcessEndLine(Model):
    """This last line has the process's result, or its state so far if `follow` was false."""

    type: Literal["end"] = "end"
    process: ProcessInfo


class _CellOutput(Model):
    cursor: int = Field(description="How many outputs the cell has given, with this one. Pass it to read on from here.")


class PrintedLine(Printed, _CellOutput):
    """The cell, or a program that it started, has printed this text."""

    type: Literal["printed"] = "printed"


class DisplayLine(Display, _CellOutput):
    """The cell has shown this value, table or picture."""

    type: Literal["display"] = "display"


class ExceptionLine(CodeError, _CellOutput):
    """The cell's code has failed. The stream itself has not, so an `end` line follows."""

    type: Literal["exception"] = "exception"


class CellEndLine(Ending):
    """This last line has the cell's outcome."""

    type: Literal["end"] = "end"


class ProgressLine(Model):
    """The pull has come this far."""

    type: Literal["progress"] = "progress"
    progress: Progress


class LogLine(Model):
    """The build has printed this text."""

    type: Literal["log"] = "log"
    text: str


class ImageEndLine(Model):
    """This last line has the image that is now in the store."""

    type: Literal["end"] = "end"
    image: ImageInfo


class WatchingLine(Model):
    """The watch is in place, so every later change is reported."""

    type: Literal["watching"] = "watching"


class ChangeLine(Model):
    """A file has changed."""

    type: Literal["change"] = "change"
    event: FileEvent


class TunnelLine(Model):
    """This first line has the ID to write to."""

    type: Literal["tunnel"] = "tunnel"
    tunnel_id: str


class TunnelDataLine(Model):
    """The port has sent these bytes."""

    type: Literal["data"] = "data"
    data: str = Field(description="The bytes in base64. With none, the port has closed its end.")
