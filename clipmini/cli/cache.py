"""`clipmini cache`."""

from clipmini.cli.terminal import format_table, print_lines
from clipmini.io import cache


def run_command(clear: bool = False) -> None:
    initial_bytes = cache.get_disk_usage()
    if clear:
        cache.clear()
    with cache.open_database() as database:
        usage = database.get_usage()
    if usage:
        rows = [(kind, f"{count:,}", _format_megabytes(byte_count)) for kind, count, byte_count in usage]
        print_lines(format_table(rows, ["kind", "items", "size"], colalign=["left", "right", "right"]), "")
    used_bytes, limit = cache.get_disk_usage(), cache.get_size_limit()
    print_lines(
        f"{cache.get_directory()} uses {_format_megabytes(used_bytes)} of {limit / 1e9:g} GB (CLIPMINI_CACHE_GB)."
    )
    if clear:
        note = " The rest is in use by a run." if usage else ""
        print_lines(f"Freed {_format_megabytes(max(0, initial_bytes - used_bytes))}.{note}")


def _format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB"
