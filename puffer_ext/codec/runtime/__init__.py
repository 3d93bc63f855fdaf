"""What kernels run on: compilation, vector instructions and threads."""
