"""All ZooKeeper."""
