"""`auto`: measuring the data, and choosing its encoding."""
