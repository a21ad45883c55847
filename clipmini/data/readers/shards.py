"""WebDataset shards: .tar files in which an image and its caption share a stem. They are read without extraction."""

import tarfile
from collections import defaultdict
from functools import partial
from pathlib import Path, PurePosixPath

from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.sidecars import TEXT_SUFFIXES, add_sidecar_captions
from clipmini.data.records import Row, Source, make_invalid_row
from clipmini.io.discovery import ImageFile, get_file_signature, is_ignored, is_image


def read_shard(path: Path, options: ReadOptions) -> Source:
    samples: dict[PurePosixPath, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    rows = []
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if member.isfile() and not any(map(is_ignored, name.parts)):
                    samples[name.with_suffix("")][name.suffix.lower()] = member
            _verify_end_of_archive(path, archive.offset)
    except tarfile.TarError as error:
        rows.append(make_invalid_row(path, f"it is damaged, or compressed and must be extracted first ({error})"))

    caption_suffixes, signature, used_suffixes = _get_caption_suffixes(options), get_file_signature(path), set()
    for members in samples.values():
        image = next((member for member in members.values() if is_image(PurePosixPath(member.name))), None)
        caption = next((members[suffix] for suffix in caption_suffixes if suffix in members), None)
        file = ImageFile(f"{path.name}/{image.name}", signature, partial(_read_member, path, image)) if image else None
        row = Row(file, [], None, f"{path} {next(iter(members.values())).name}")
        if caption:
            used_suffixes.add(PurePosixPath(caption.name).suffix)
            row = add_sidecar_captions(row, f"{path} {caption.name}", partial(_read_member, path, caption), options)
        if image or caption:
            rows.append(row)
    read_from = {"images": "the shards", "captions": f"their {' and '.join(sorted(used_suffixes))} files"}
    is_labeled = bool(options.caption_template) or used_suffixes == {".cls"}
    return Source(rows, "WebDataset shards", read_from, is_labeled=is_labeled, has_embedded_images=True)


def _verify_end_of_archive(path: Path, offset: int) -> None:
    """Raise unless only zero blocks follow `offset`. tarfile treats a damaged or missing header as the end."""
    with path.open("rb") as file:
        file.seek(offset)
        remainder = file.read(1 << 24)
    if len(remainder) < tarfile.BLOCKSIZE or remainder.strip(b"\0"):
        raise tarfile.ReadError(f"no valid header at byte {offset:,}, so later samples cannot be read")


def _get_caption_suffixes(options: ReadOptions) -> list[str]:
    """Return suffixes in order of preference. `caption_column` may name a suffix or a JSON field."""
    overrides = [f".{options.caption_column.lstrip('.')}"] if options.caption_column else []
    if options.caption_template:
        return [*overrides, ".cls", ".json"]
    return [*(overrides or TEXT_SUFFIXES), ".json", ".cls"]


def _read_member(path: Path, member: tarfile.TarInfo) -> bytes:
    with path.open("rb") as file:
        file.seek(member.offset_data)
        return file.read(member.size)
