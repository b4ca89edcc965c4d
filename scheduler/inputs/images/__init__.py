"""From the files in a prompt to tiles of pixels."""
