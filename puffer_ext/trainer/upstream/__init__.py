"""The only ways in which PufferLib's own code is imported or changed."""
