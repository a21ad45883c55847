"""A directory of images, captioned by tables, by sidecar files or by subdirectory names."""

from pathlib import Path

from clipmini.data.labels import PathParts, assign_labels
from clipmini.data.readers.flickr8k import find_caption_file, read_flickr8k
from clipmini.data.readers.hub import read_saved_dataset
from clipmini.data.readers.image_paths import make_image_file
from clipmini.data.readers.labeling_tools import CVAT_FILE
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.sidecars import find_sidecars, read_sidecars
from clipmini.data.readers.tables import read_table, read_tables
from clipmini.data.records import Row, Source, make_invalid_row
from clipmini.data.split_names import find_split_depth, find_split_in_file_name, parse_split_name
from clipmini.errors import require
from clipmini.io.discovery import DirectoryListing, is_image, list_files, summarize_skipped

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # the last is Roboflow's
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")  # not .txt, which may be notes


def read_directory(directory: Path, options: ReadOptions) -> Source:
    if caption_path := find_caption_file(directory):
        return read_flickr8k(directory, caption_path)
    if (directory / "dataset_dict.json").exists() or (directory / "dataset_info.json").exists():
        return read_saved_dataset(directory, options)
    listing = list_files(directory)
    images = list(filter(is_image, listing.files))
    errors = [f"{path}: {reason}" for path, reason in listing.unreadable.items()]
    require(listing.files or not errors, "\n".join(errors))
    source = _read_layout(directory, listing, images, options)
    source.rows += [make_invalid_row(path, reason) for path, reason in listing.unreadable.items()]
    source.skipped += [f"{path}: {reason}" for path, reason in listing.skipped.items()]
    if not source.has_embedded_images:
        handled_paths = {str(row.image.path) for row in source.rows if row.image}
        handled_paths.update(message.rpartition(": ")[0] for message in source.skipped)
        source.skipped += [f"{path}: it has no caption" for path in images if str(path) not in handled_paths]
    return source


def _read_layout(directory: Path, listing: DirectoryListing, images: list[Path], options: ReadOptions) -> Source:
    """Try each layout in turn, starting with the most explicit."""
    files = listing.files

    def filter_by_suffix(suffix: str) -> list[Path]:
        return [path for path in files if path.suffix.lower() == suffix]

    if metadata_files := [path for path in files if path.name.lower() in METADATA_FILES]:
        return read_tables(directory, metadata_files, options)
    sidecars = find_sidecars(images, files, options) if not options.caption_template else []
    if sum(map(bool, sidecars)) > len(images) / 2:
        return read_sidecars(directory, images, sidecars, options)
    # img2dataset writes a Parquet file of URLs beside each shard, so shards take precedence.
    if archives := (filter_by_suffix(".tar") if not images else []) or filter_by_suffix(".parquet"):
        return read_tables(directory, archives, options)
    skipped = summarize_skipped(f"{path}: {reason}" for path, reason in listing.skipped.items())
    require(images, f"{directory} contains no readable images, Parquet files or .tar shards. {skipped}".strip())
    class_paths = _get_class_paths(directory, images, options) if options.caption_template else []
    if len(set(class_paths)) > 1:
        return _read_class_directories(directory, images, class_paths, options)
    json_files = filter_by_suffix(".json")
    if coco_files := [path for path in json_files if path.parent.name == "annotations" and "captions" in path.name]:
        return read_tables(directory, coco_files, options)

    tables = [
        path for path in files if path.suffix.lower() in TABLE_SUFFIXES or path.name in ("captions.txt", CVAT_FILE)
    ]
    if any(sidecars):
        tables = [path for path in tables if path.suffix != ".json"]
        if not tables:
            return read_sidecars(directory, images, sidecars, options)
    # A workbook beside other captions is more likely to be notes. ~$ marks Excel's lock file.
    tables = tables or [path for path in filter_by_suffix(".xlsx") if not path.name.startswith("~$")]
    if tables:
        return _read_detected_tables(
            directory, [path for path in tables if path.parent == directory] or tables, options
        )
    class_paths = class_paths or _get_class_paths(directory, images, options)
    require(
        options.caption_template or len(set(class_paths) - {()}) > 1,
        f"{directory} contains images but no captions or classes. Add a .txt file beside each image or a metadata.csv, "
        "or put the images in one subdirectory per class.",
    )
    return _read_class_directories(directory, images, class_paths, options)


def _get_class_paths(directory: Path, images: list[Path], options: ReadOptions) -> list[PathParts]:
    """Return each image's directory, relative to `directory` and without the part that names a split."""
    parents = [image.parent.relative_to(directory).parts for image in images]
    split_depth = find_split_depth(parents, options.split_folders)
    if len({parts[:1] for parts in parents}) == 1 and parents[0] and parse_split_name(parents[0][0]):
        split_depth = 0  # the only subdirectory is a split
    return [tuple(name for depth, name in enumerate(parts) if depth != split_depth) for parts in parents]


def _read_class_directories(
    directory: Path, images: list[Path], parents: list[PathParts], options: ReadOptions
) -> Source:
    labels = assign_labels(parents, options.label_depth)
    rows, skipped = [], []
    for path, parts in zip(images, parents, strict=True):
        if parts and not labels[parts]:
            skipped.append(f"{path}: its directory is a date, not an album or a class")
        else:
            image = make_image_file(path.relative_to(directory).as_posix(), path)
            rows.append(Row(image, [labels[parts]], None, str(directory)))
    require(
        rows,
        f"The directories in {directory}, such as '{'/'.join(parents[0])}', are dates and not albums. "
        "To use their names as labels anyway, add --data.label_depth 1.",
    )
    read_from = {"images": "the files", "captions": "the directory names"}
    return Source(rows, "class or album directories", read_from, skipped, is_labeled=True)


def _read_detected_tables(directory: Path, tables: list[Path], options: ReadOptions) -> Source:
    """Read one table, one per subdirectory, or one per split."""
    if len(tables) == 1:
        source = read_table(tables[0], options)
        source.layout += f" ({tables[0].relative_to(directory)})"
        return source
    names = [str(table.relative_to(directory)) for table in tables[:10]]
    require(
        len({table.parent for table in tables}) == len(tables) or all(map(find_split_in_file_name, tables)),
        f"{directory} contains several tables: {', '.join(names)}. Set --data.source to one of them.",
    )
    return read_tables(directory, tables, options)
