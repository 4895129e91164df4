"""The contest between tactics, and the caches."""
