"""The page and REST route of nodes, partitions, pools and workers."""
