"""What every exported library shares: names, header, metadata, linking and loading."""
