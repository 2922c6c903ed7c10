"""ZeRO-3: shards, their files on NVMe, and the machinery that gathers them."""
