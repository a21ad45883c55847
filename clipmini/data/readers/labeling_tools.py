"""The classification exports of Label Studio and CVAT, converted to rows with an `image` and a `label`."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from clipmini.data.readers.columns import Entries, read_entries
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Source
from clipmini.errors import ClipminiError, require

CVAT_FILE = "annotations.xml"


def is_label_studio_task(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def convert_label_studio_task(task: dict[str, Any]) -> dict[str, Any]:
    """Return the task's image, with the choices or else the texts of its last annotation that was not cancelled."""
    annotations = [entry for entry in task["annotations"] if isinstance(entry, dict) and not entry.get("was_cancelled")]
    values = [result.get("value", {}) for entry in annotations[-1:] for result in entry.get("result", [])]
    texts = [text for value in values for text in value.get("text", [])]
    choices = [choice for value in values for choice in value.get("choices", [])]
    image = task["data"].get("image") or next(iter(task["data"].values()), None)
    return {"image": image} | ({"caption": texts} if texts and not choices else {"label": choices})


def read_cvat(path: Path, options: ReadOptions) -> Source:
    """Read the image tags of a 'CVAT for images' export."""
    try:
        images = ElementTree.parse(path).getroot().findall("image")
    except ElementTree.ParseError as error:
        raise ClipminiError(f"{path} is not valid XML: {error}.") from error
    require(
        any(image.find("tag") is not None for image in images),
        f"{path} has no <image> with a <tag>. The only XML that can be read is a CVAT export of image tags.",
    )
    entries: Entries = [
        (
            f"{path} image {number}",
            {
                "image": image.get("name"),
                "label": [tag.get("label") for tag in image.iter("tag")],
                "subset": image.get("subset"),
            },
        )
        for number, image in enumerate(images, 1)
    ]
    return read_entries(path, entries, options, "a CVAT export")
