"""The nodes and workers that share a store, and which node owns each partition."""
