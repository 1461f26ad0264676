"""Ready-made hooks and handles for a framework that has a `vjp`. Start reading at `hooks`."""
