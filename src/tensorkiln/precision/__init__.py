"""Which type each product computes in, and why."""
