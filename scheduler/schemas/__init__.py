"""Reads JSON Schemas, for the grammars that enforce them and for the tool calls that they type."""
