"""What every part uses. This file imports nothing, so that clients and policy stay light."""
