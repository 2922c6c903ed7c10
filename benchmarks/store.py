"""The traffic through a real TCP store as ranks are added. Each rank is a thread with a connection of its own."""

from support import crowd, stores


def main():
    print("ranks, MB, KB a rank, keys left, seconds, MB if every rank read every message")
    with stores.host() as host:
        for size in (16, 64, 256, 1024):
            _, nbytes, keys, seconds = crowd.meet(host, size)
            quadratic = size**2 * len(crowd.MESSAGE) * crowd.MEETINGS
            print(
                f"{size}, {nbytes / 1e6:.2f}, {nbytes / size / 1e3:.1f}, {keys}, {seconds:.1f}, {quadratic / 1e6:.0f}"
            )


if __name__ == "__main__":
    main()
