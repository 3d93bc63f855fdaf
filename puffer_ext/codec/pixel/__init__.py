"""The pixel codec: records that predict a frame from its own rows and planes, and from time."""
