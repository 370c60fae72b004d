"""The `tokensan` command."""
