"""Where a store's bytes live, and how they are given back."""
