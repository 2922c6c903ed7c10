"""The traffic through a real TCP store as ranks are added. Each rank is a thread with a connection of its own."""

from benchmarks import tables
from rig import crowd, stores


def main():
    rows = [("Ranks", "MB in all", "KB for each rank", "Keys left")]
    with stores.host() as host:
        for size in (16, 64, 256, 1024):
            _, nbytes, keys, _ = crowd.meet(host, size)
            rows.append((f"{size:,}", f"{nbytes / 1e6:.2f}", f"{nbytes / size / 1e3:.1f}", keys))
    tables.save("store", rows)


if __name__ == "__main__":
    main()
