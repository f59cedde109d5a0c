"""How a caller sees a run as it happens."""

from pathlib import Path

from sandyard.model.network import Denial
from sandyard.tasks.records import Step


class Watcher:
    """Override what you need. Each does nothing by default."""

    def opened(self, folder: Path) -> None:
        """From now on the run can be resumed from this folder."""

    def began(self, step: Step) -> None:
        pass

    def printed(self, step: Step, data: bytes) -> None:
        """Output of a stage or a check, as it is: nothing is hidden in it."""

    def denied(self, step: Step, denial: Denial) -> None:
        """The network refused something while the step ran."""

    def ended(self, step: Step) -> None:
        pass
