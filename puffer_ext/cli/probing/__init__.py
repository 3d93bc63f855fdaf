"""The parts of `puffer-ext probe`: capture real observations, then try each method on them."""
