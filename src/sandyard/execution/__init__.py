"""What happens in a ready sandbox: processes, files, its network, previews and secrets."""
