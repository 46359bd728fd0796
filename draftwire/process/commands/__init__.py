"""What every command has: grouped help, --version, --config, sizes such as 8k, and other servers' flags."""
