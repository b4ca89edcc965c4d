"""The registry that many servers share: names in PostgreSQL, and files in S3 or a folder."""
