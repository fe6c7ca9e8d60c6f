MIB, GIB = 1 << 20, 1 << 30


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def format_memory(size: float) -> str:
    """In the binary units in which memory is sold, and which llama.cpp prints."""
    return f"{size / GIB:,.2f} GiB" if size >= GIB else f"{size / MIB:.1f} MiB"
