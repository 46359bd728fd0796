"""What every command has: grouped help, --version, --config, and sizes such as 8k."""
