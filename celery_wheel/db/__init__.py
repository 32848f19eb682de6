"""Engines, connections and transactions, alike on every kind of database."""
