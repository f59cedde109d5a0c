"""Builds from a Dockerfile's text, and what the image then holds."""

import io
import json
import tarfile


def build(place, context, text, name="app:1", **options):
    (context / "Dockerfile").write_text(text)
    log = io.StringIO()
    return place.client.images.build(context, name, on_log=log.write, **options), log.getvalue()


def added(place, name, below=1):
    """Each path that the layers above the base's write: a file's text, a link's target, or None, and the header."""
    place.client.images.export(name, saved := io.BytesIO())
    saved.seek(0)
    found = {}
    with tarfile.open(fileobj=saved) as image:
        for path in json.load(image.extractfile("manifest.json"))[0]["Layers"][below:]:
            with tarfile.open(fileobj=image.extractfile(path)) as layer:
                for each in layer:
                    text = layer.extractfile(each).read().decode("latin-1") if each.isreg() else each.linkname or None
                    found[each.name.removeprefix("./")] = text, each
    return found


def texts(found):
    """Leave the folders out of what `added` returned."""
    return {path: text for path, (text, _) in found.items() if text is not None}
